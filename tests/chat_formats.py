"""A SentencePiece-style tokenizer, and small chat templates in the manner of each family."""

from string import ascii_letters

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests.tiny import CHATML, tiny_tokenizer

HERMES = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} Use <tool_call></tool_call>.<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>"
    "{% endfor %}<|im_start|>assistant\n{% if think %}<think>\n{% endif %}"
)
LLAMA = (
    "{% if tools %}Environment: ipython. Reply with name and parameters. {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.content }}"
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
    "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>{% endfor %}"
)
MISTRAL = (
    "{{ tools | tojson }}{% for m in messages %}[INST]{{ m.content }}{{ m.tool_call_id }}"
    "{% for c in m.tool_calls %}{% if c.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}"
    "{% endif %}[TOOL_CALLS]{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
)
# name: (template, special tokens, other added tokens)
FAMILIES = {
    "no_tools": (CHATML, [], []),
    "hermes": (HERMES, [], ["<tool_call>", "</tool_call>", "<think>", "</think>"]),
    "llama": (LLAMA, ["<|python_tag|>"], []),
    "mistral": (MISTRAL, ["[INST]", "[TOOL_CALLS]"], []),
    "mistral_args": (MISTRAL.replace("{{ c.id }}", "{{ c.id }}[ARGS]"), ["[TOOL_CALLS]", "[ARGS]"], []),
}


def function_tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [function_tool("weather", city={"enum": ["Oslo", "Köln"]}), function_tool("now")]


def family_tokenizer(family):
    template, specials, added = FAMILIES[family]
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=True) for text in specials], special_tokens=True)
    tokenizer.add_tokens(added)
    tokenizer.chat_template = template
    return tokenizer


def sentencepiece_tokenizer(chat_template=None):
    """Marks spaces with ▁, falls back to bytes, strips a text's first space and adds a BOS."""
    merges = [("▁", "P"), ("▁", "i"), ("▁i", "s"), ("N", "D")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *ascii_letters]
    vocab = {piece: index for index, piece in enumerate([*pieces, *map("".join, merges)])}
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=chat_template,
    )
