"""Control tokens and replies for the templates in CHAT_TEMPLATES' folder `newer`, as in `families.json`.

The tokens are read from each template's text. Which of them are special is model-labelled, and unchecked
against the real tokenizers. Each call is what its template renders; the thoughts are model-written.
"""

_OSLO = '{"city": "Oslo", "days": 2}'
_THINK = ["<think>", "</think>"]
_M3 = "]<]minimax[>["  # MiniMax M3 writes this token before each tag of a call

NEWER = {
    "apriel1.6": {
        "bos": "<s>",
        "ends": ["</s>", "<|end|>"],
        "special": [
            "<s>",
            "<|begin_system|>",
            "<|begin_user|>",
            "<|begin_assistant|>",
            "<|begin_tool_result|>",
        ],
        "added": ["<tool_calls>", "</tool_calls>"],
        "call": "Two and two.\n[BEGIN FINAL RESPONSE]\n"
        f'\n<tool_calls>[{{"name": "weather", "arguments": {_OSLO}}}]</tool_calls>',
        "thought": "Two and two.\n[BEGIN FINAL RESPONSE]\nIt is 4.",
    },
    "deepseek-v3.2": {
        "bos": "<｜begin▁of▁sentence｜>",
        "ends": ["<｜end▁of▁sentence｜>"],
        "special": ["<｜begin▁of▁sentence｜>"],
        "added": ["<｜User｜>", "<｜Assistant｜>", "｜DSML｜", *_THINK],
        "call": '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="weather">\n'
        '<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
        "thought": "Two and two.</think>It is 4.",
        "thought_options": {"thinking": True},
    },
    "glm4.7-flash": {
        "ends": ["<|endoftext|>", "<|user|>", "<|observation|>"],
        "special": ["[gMASK]", "<sop>", "<|system|>", "<|assistant|>"],
        "added": [
            *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
            *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", *_THINK),
        ],
        "call": "</think><tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
        "thought": "Two and two.</think>It is 4.",
    },
    "lfm2.5": {
        "bos": "<|startoftext|>",
        "ends": ["<|im_end|>"],
        "special": ["<|startoftext|>", "<|im_start|>", "<|tool_call_start|>", "<|tool_call_end|>"],
        "added": _THINK,
        "call": "<|tool_call_start|>[weather(city='Oslo', days=2)]<|tool_call_end|>",
        "thought": "<think>Two and two.</think>It is 4.",
    },
    "minicpm5": {
        "bos": "<s>",
        "ends": ["<|im_end|>"],
        "special": ["<s>", "<|im_start|>"],
        "added": ["<tool_response>", "</tool_response>", *_THINK],
        "call": '<function name="weather"><param name="city">Oslo</param>'
        '<param name="days">2</param></function>',
        "thought": "Two and two.\n</think>\n\nIt is 4.",
        "thought_options": {"enable_thinking": True},
    },
    "minimax-m2": {
        "ends": ["[e~["],
        "special": ["]~!b[", "]~b]"],
        "added": ["<minimax:tool_call>", "</minimax:tool_call>", *_THINK],
        "call": '\n</think>\n\n\n<minimax:tool_call>\n<invoke name="weather">\n'
        '<parameter name="city">Oslo</parameter>\n<parameter name="days">2</parameter>\n'
        "</invoke>\n</minimax:tool_call>",
        "thought": "Two and two.\n</think>\n\nIt is 4.",
    },
    "minimax-m3": {
        "ends": ["[e~["],
        "special": ["]~!b[", "]~b]", "]<]image[>[", "]<]video[>[", _M3],
        "added": ["<mm:think>", "</mm:think>", "<tool_call>", "</tool_call>"],
        "call": f'</mm:think>{_M3}<tool_call>\n{_M3}<invoke name="weather">{_M3}<city>Oslo{_M3}</city>'
        f"{_M3}<days>2{_M3}</days>{_M3}</invoke>\n{_M3}</tool_call>",
        "drops_nulls": True,
        "thought": "<mm:think>Two and two.</mm:think>It is 4.",
    },
    "seed-oss": {
        "bos": "<seed:bos>",
        "ends": ["<seed:eos>"],
        "special": ["<seed:bos>"],
        "added": [
            *("<seed:think>", "</seed:think>", "<seed:tool_call>", "</seed:tool_call>"),
            *("<seed:cot_budget_reflect>", "</seed:cot_budget_reflect>"),
        ],
        "call": "<seed:tool_call>\n<function=weather>\n<parameter=city>Oslo</parameter>\n"
        "<parameter=days>2</parameter>\n</function>\n</seed:tool_call>",
        "thought": "<seed:think>Two and two.</seed:think>\nIt is 4.",
    },
    "solar-open": {
        "ends": ["<|flush|>", "<|calls|>"],  # <|end|> also closes a thought, so it cannot end the reply
        "special": [
            *("<|begin|>", "<|end|>", "<|think|>", "<|content|>", "<|tool_calls|>", "<|tool_response|>"),
            *(f"<|tool_call:{part}|>" for part in ("begin", "name", "args", "end")),
            *(f"<|tool_response:{part}|>" for part in ("begin", "name", "result", "end")),
        ],
        "call": "<|tool_calls|><|tool_call:begin|>a1b2c3d4e5<|tool_call:name|>weather"
        f"<|tool_call:args|>{_OSLO}<|tool_call:end|>",
        "thought": "<|think|>Two and two.<|end|><|begin|>assistant<|content|>It is 4.",
    },
}
