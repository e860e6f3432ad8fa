"""How a model's files say that its inputs are written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from runner.errors import InvalidRequestError
from runner.params import PoolingParams


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    max_length: int = 0  # in tokens
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name, such as "query"
    default_prompt: str = ""
    uses_template: bool = False  # whether inputs go through the chat template, if there is one
    template_options: Mapping[str, Any] = field(default_factory=dict)

    def prompt_for(self, params: PoolingParams) -> str:
        if params.instruction is not None:
            return params.instruction
        if params.prompt_name is None:
            return self.default_prompt
        if params.prompt_name not in self.prompts:
            known = ", ".join(self.prompts) or "none; give the prompt's text as instruction"
            message = f"the model has no prompt named {params.prompt_name!r:.40}; it has {known}"
            raise InvalidRequestError(message, "prompt_name")
        return self.prompts[params.prompt_name]
