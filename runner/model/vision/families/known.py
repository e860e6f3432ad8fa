"""The families whose images are served."""

from collections.abc import Mapping

from runner.model.vision.families.family import Family
from runner.model.vision.families.gemma3 import Gemma3
from runner.model.vision.families.gemma4 import Gemma4
from runner.model.vision.families.idefics3 import Idefics3
from runner.model.vision.families.mistral3 import Mistral3
from runner.model.vision.families.qwen3 import Qwen3

# By the `model_type` in config.json.
FAMILIES: Mapping[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "mistral3": Mistral3,
    "qwen3_5": Qwen3,
    "qwen3_5_moe": Qwen3,
    "qwen3_vl": Qwen3,
    "qwen3_vl_moe": Qwen3,
    "smolvlm": Idefics3,
}
