"""The families that can be served."""

from moeserve.errors import StartupError
from moeserve.models.base import Model
from moeserve.models.deepseek_v3 import DeepseekV2, DeepseekV3
from moeserve.models.deepseek_v4 import DeepseekV4
from moeserve.models.deepseek_v32 import DeepseekV32, Glm
from moeserve.models.deepseek_v41 import DeepseekV41
from moeserve.models.granite_moe import GraniteMoe
from moeserve.models.llama4 import Llama4
from moeserve.models.qwen3_moe import Qwen3, Qwen3Moe
from moeserve.models.qwen3_next import Qwen3Next, Qwen35
from moeserve.models.qwen4 import Qwen4

# By the config's model_type, less any `_text` at its end.
FAMILIES: dict[str, type[Model]] = {
    "deepseek_v2": DeepseekV2,
    "deepseek_v3": DeepseekV3,
    "deepseek_v32": DeepseekV32,
    "deepseek_v4": DeepseekV4,
    "deepseek_v41": DeepseekV41,
    "glm_moe_dsa": Glm,
    "granitemoe": GraniteMoe,
    "kimi_k2": DeepseekV3,
    "llama4": Llama4,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen4": Qwen4,
    "qwen4_exp": Qwen4,
    "qwen4_moe": Qwen4,
}


def family_of(model_type: str) -> type[Model]:
    if model_type not in FAMILIES:
        raise StartupError(
            f"The model type {model_type} is not supported: use {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[model_type]
