"""The few formats that are written by hand, because no template shows them or they are of their own kind."""

from dataclasses import replace
from typing import Any

from runner.text.markup import ANY, ARGUMENTS, NAME
from runner.text.reply.format import THINK, ReplyFormat, Thinking
from runner.text.tools.formats import HERMES, JSON_CALL, CallFormat

# gpt-oss writes a reply as several messages, each with a header that names a channel and a recipient.
CHANNEL_CALL = f"{NAME}{ANY}<|message|>{ARGUMENTS}"
CHANNELS = ReplyFormat(
    thinking=Thinking(opener="<|channel|>analysis<|message|>", closer="<|end|>", sequel="<|start|>assistant"),
    answer_openers=(
        "<|channel|>final<|message|>",
        f"<|channel|>final{ANY}<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    answer_closer="<|end|>",
    calls=(
        CallFormat(
            opener="<|channel|>commentary to=functions.",
            call=f"{NAME} <|constrain|>json<|message|>{ARGUMENTS}",
            bare=True,
        ),
        *(
            CallFormat(opener=f"{channel}to=functions.", call=CHANNEL_CALL, bare=True)
            for channel in ("", "<|channel|>commentary ", "<|channel|>analysis ")
        ),
        HERMES,
    ),
)

# Granite's template describes these in prose only.
GRANITE = CallFormat(opener="<|tool_call|>[", call=JSON_CALL, separator=", ", closer="]")
GRANITE_ANSWER = ("<response>", "</response>")

PYTHON_TAG = "<|python_tag|>"  # Llama may begin a call with it, though its template does not

# The call formats that saved states of version 1 name.
_LLAMA = CallFormat(
    opener="", call=JSON_CALL.replace('"arguments"', '"parameters"'), separator="; ", bare=True
)
_VERSION_1 = {
    None: (),
    "hermes": (HERMES,),
    "llama": (_LLAMA, replace(_LLAMA, opener=PYTHON_TAG, bare=False)),
    "mistral": (replace(GRANITE, opener="[TOOL_CALLS]["),),
    "mistral_args": (CallFormat(opener="[TOOL_CALLS]", call=f"{NAME}[ARGS]{ARGUMENTS}"),),
}


def saved_reply_format(fields: dict[str, Any]) -> ReplyFormat:
    """From a saved state. Version 1 named one of four call formats."""
    if "tool_format" not in fields:
        return ReplyFormat.from_json(fields)
    thinking = replace(THINK, opened=fields["reasoning_opened"]) if fields["reasoning"] else None
    return ReplyFormat(
        thinking=thinking,
        calls=_VERSION_1[fields["tool_format"]],
        tools={name: {} for name in fields["tool_names"]},
        parallel_tool_calls=fields["parallel_tool_calls"],
    )
