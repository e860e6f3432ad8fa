"""A worker whose model follows a script, for requests in the shapes that coding agents send."""

import json

import pytest

from dev.checks.agents.scripted import save_scripted_model
from tests.app.server import serving
from tests.tiny import tiny_tokenizer

# As strict as the newest real ones: one system message, at the start, and only some efforts.
TEMPLATE = """\
{% if reasoning_effort | default('low') not in ('low', 'medium', 'xhigh') %}
{{ raise_exception('Another effort') }}
{% endif %}
<|im_start|>setup effort={{ reasoning_effort }} {{ tools | tojson if tools }} {{ documents or '' }}<|im_end|>
{% for m in messages %}
{% if m.role == 'system' and not loop.first %}{{ raise_exception('A late system message') }}{% endif %}
<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def call(name, **arguments):
    written = json.dumps({"name": name, "arguments": arguments})
    return f"<think>Use {name}.</think><tool_call>{written}</tool_call>"


SCRIPT = {
    "Qread": call("read", path="notes.txt"),
    "Qpatch": call("apply_patch", input='+say "é"\n'),
    "Qtwin": call("mail__read", folder="inbox"),
    "Qsearch": call("tool_search", query="clocks"),
    "Qfound": call("alarm", at=7),
    "Qsecret": "<think>I have it.</think>All done.",
}


@pytest.fixture(scope="package")
def scripted(tmp_path_factory):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    folder = save_scripted_model(tmp_path_factory.mktemp("models") / "scripted", tokenizer, SCRIPT)
    with serving(folder, served_model_name="*", max_model_len=8192) as server:
        yield server
        server.wait_idle()


@pytest.fixture
def prompts(scripted, monkeypatch):
    """The text of each prompt that the model has been given during the test."""
    llm, texts = scripted.worker.llm, []
    prepare = llm.prepare

    def prepare_and_note(*arguments, **options):
        request = prepare(*arguments, **options)
        texts.append(llm.detokenize(request.prompt_token_ids))
        return request

    monkeypatch.setattr(llm, "prepare", prepare_and_note)
    return texts
