"""Fill-in-the-middle (FIM) prompts, in the tokens that a code model was trained with."""

import re

from runner.errors import InvalidRequestError
from runner.params import Infill
from runner.text.vocabulary import Vocabulary

_FORMATS = (
    "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",  # Qwen, CodeGemma, Granite 4
    "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",  # StarCoder, Granite 3
    "<｜fim▁begin｜>{prefix}<｜fim▁hole｜>{suffix}<｜fim▁end｜>",  # DeepSeek
    "[SUFFIX]{suffix}[PREFIX]{prefix}",  # Mistral
)
# Besides the model's own EOS, these end the middle: each would begin another file or document.
_ENDS = ("<|endoftext|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|fim_pad|>")


class InfillWriter:
    def __init__(self, vocabulary: Vocabulary) -> None:
        ids = {text: token for token, text in vocabulary.added.items()}
        self._format = next((each for each in _FORMATS if _markers(each) <= ids.keys()), None)
        ends = [*_ENDS, *sorted(_markers(self._format or ""))]
        self.stop_token_ids = tuple(ids[text] for text in ends if text in ids)

    def write(self, infill: Infill) -> str:
        if not (isinstance(infill.prefix, str) and isinstance(infill.suffix, str)):
            raise InvalidRequestError("a suffix, and the prompt before it, must be text", "suffix")
        if self._format is None:
            message = "suffix needs fill-in-the-middle tokens, which this model lacks; leave it out"
            raise InvalidRequestError(message, "suffix")
        return self._format.format(prefix=infill.prefix, suffix=infill.suffix)


def _markers(form: str) -> set[str]:
    return set(re.split("{prefix}|{suffix}", form)) - {""}
