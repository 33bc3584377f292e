"""A checkpoint's config.json, in one spelling whichever tool wrote it."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from moeserve.checkpoint.json_file import read_json
from moeserve.checkpoint.quantization import Quantization, read_quantization
from moeserve.errors import StartupError

Config = TypeVar("Config", bound=msgspec.Struct)

SPELLINGS = {
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "num_mtp_layers": "num_nextn_predict_layers",
    "torch_dtype": "dtype",
}
# Llama 4 Scout allows ten times this, for which RoPE's table alone takes 5 GB.
LONGEST_DEFAULT_CONTEXT = 2**20
UNSCALED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")

# Settings that change the maths, with their harmless values. A family that implements one declares its key.
HARMLESS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "sliding_window": (),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
    "swiglu_limit": (),
    "moe_layer_freq": (1,),
    "rope_interleave": (True,),
    "is_causal": (True,),
    "use_sliding_window": (False,),
    "use_bidirectional_attention": (False,),
    "position_embedding_type": ("rope",),
    "original_max_position_embeddings": (),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "query_pre_attn_scalar": (),
    "use_qk_norm": (True,),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "norm_topk_prob": (True,),
    "scoring_func": ("softmax",),
    "topk_method": ("greedy", "noaux_tc"),
    "routed_scaling_factor": (1,),
    "n_group": (1,),
    "topk_group": (1,),
    "index_topk_freq": (1,),
    "index_topk_pattern": (),
    "llama_4_scaling": (),
}
# Where a family does not read layer_types, these say only that a layer is of that family's one kind.
PLAIN_LAYERS = ("full_attention", "indexed_attention", "deepseek_sparse_attention")
COUNTS = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "num_experts",
    "num_experts_per_tok",
    "max_position_embeddings",
    "head_dim",
    "moe_intermediate_size",
    "n_group",
    "topk_group",
    "decoder_sparse_step",
    "interleave_moe_layer_step",
    "no_rope_layer_interval",
    "floor_scale",
)
OBJECTS = ("text_config", "rope_scaling", "rope_parameters", "quantization_config")


@dataclass(frozen=True)
class CheckpointConfig:
    model_type: str
    values: dict[str, Any]
    quantization: Quantization
    nulls: frozenset[str] = frozenset()  # the keys that are set to null, which `values` leaves out
    added: frozenset[str] = frozenset()  # the keys that only --hf-overrides has

    @property
    def vocab_size(self) -> int:
        return self._required("vocab_size")

    @property
    def max_length(self) -> int:
        """The longest sequence that the model allows, stretched RoPE included."""
        length, rope = self._required("max_position_embeddings"), self.values["rope_parameters"]
        if rope["rope_type"] == "yarn":
            return max(length, int(rope["original_max_position_embeddings"] * rope["factor"]))
        return int(length * rope.get("factor", 1)) if rope["rope_type"] == "linear" else length

    def context_length(self, requested: int | None) -> int:
        """The length to build for, given --max-model-len."""
        if requested is None:
            return min(self.max_length, LONGEST_DEFAULT_CONTEXT)
        if requested == -1:
            return self.max_length
        if not 0 < requested <= self.max_length:
            raise StartupError(
                f"--max-model-len {requested} is outside this model's range of 1 to {self.max_length}; "
                "a longer context needs RoPE scaling in --hf-overrides."
            )
        return requested

    def typed(self, config_class: type[Config]) -> Config:
        """The values that a family reads. Refuses settings that it would silently ignore."""
        fields = {field.name: field for field in msgspec.structs.fields(config_class)}
        unread = {key: value for key, value in self.values.items() if key not in fields}
        refused = {key: unread[key] for key in HARMLESS if key in unread and unread[key] not in HARMLESS[key]}
        kinds = unread.get("layer_types", [])
        if other := [
            kind for kind in (kinds if isinstance(kinds, list) else [kinds]) if kind not in PLAIN_LAYERS
        ]:
            refused["layer_types"] = other[0]
        if refused:
            settings = " and ".join(f"{k} to {msgspec.json.encode(v).decode()}" for k, v in refused.items())
            raise StartupError(f"The config sets {settings}, which is not supported for {self.model_type}.")
        for key in sorted(self.added - {*fields, *HARMLESS, *OBJECTS, *UNSCALED_ROPE_KEYS}):
            if close := difflib.get_close_matches(key, [*fields, *OBJECTS, *UNSCALED_ROPE_KEYS], 1, 0.9):
                raise StartupError(f"--hf-overrides has the unknown key {key}: the nearest is {close[0]}.")
        try:
            nulls = {key: _null_for(fields[key]) for key in self.nulls & fields.keys()}
            return msgspec.convert(self.values | nulls, config_class, strict=False)
        except msgspec.ValidationError as error:
            raise StartupError(f"The config does not describe a {self.model_type} model: {error}.") from None

    def _required(self, key: str) -> int:
        if key not in self.values:
            raise StartupError(f"The config has no {key}.")
        return int(self.values[key])


def _null_for(field: msgspec.structs.FieldInfo) -> Any:
    """As models' own code reads a null: a switch is off, and a list is worked out from other keys.

    Anything else stays None, which only a field that gives it a meaning accepts.
    """
    if isinstance(field.default, bool):
        return False
    if field.default_factory is dict:
        return {}
    return field.default if isinstance(field.default, tuple | frozenset) else None


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> CheckpointConfig:
    if not (folder / "config.json").exists():
        raise StartupError(f"{folder} has no config.json, so it is not a checkpoint folder.")
    try:
        stored, changes = _flattened(read_json(folder / "config.json")), _flattened(overrides or {})
        values = _overridden(stored, changes)
        quantization = read_quantization(values, read_json(folder / "hf_quant_config.json"))
    except (AttributeError, TypeError, ValueError) as error:
        raise StartupError(f"The config in {folder} has a value of the wrong type: {error}.") from None
    if not isinstance(values.get("model_type"), str):
        raise StartupError(f"{folder / 'config.json'} has no model_type.")
    _check_numbers(values)
    nulls = frozenset(key for key, value in (stored | changes).items() if value is None) - values.keys()
    return CheckpointConfig(
        values["model_type"].removesuffix("_text"),
        values,
        quantization,
        nulls,
        frozenset(changes.keys() - stored.keys()),
    )


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """The text model's settings, at the top level and under our spellings."""
    for key in OBJECTS:
        if not isinstance(config.get(key) or {}, dict):
            raise StartupError(f"The config's {key} must be a JSON object, not {config[key]!r}.")
    merged = {**config, **(_flattened(text) if (text := config.get("text_config")) else {})}
    merged.pop("text_config", None)
    respelled = {SPELLINGS[key]: value for key, value in merged.items() if key in SPELLINGS}
    return {key: value for key, value in merged.items() if key not in SPELLINGS} | _without_nulls(respelled)


def _overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    rope = _rope_settings(config)
    if overrides.keys() & {"rope_scaling", "rope_parameters"}:  # a new scaling replaces the old one whole
        rope = {key: rope[key] for key in UNSCALED_ROPE_KEYS if key in rope}
    values = _without_nulls(config | overrides)
    rope = {"rope_type": "default"} | rope | _rope_settings(overrides)
    if rope["rope_type"] != "default":
        length = values.get("max_position_embeddings", 1)
        original = int(rope.setdefault("original_max_position_embeddings", length))
        rope["factor"] = float(rope.get("factor", length / max(original, 1)))
    for key in ("rope_scaling", "rope_theta"):
        values.pop(key, None)
    if values.get("use_sliding_window") is False:
        values.pop("sliding_window", None)
    return values | {"rope_parameters": rope}


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    rope = _without_nulls({key: config.get(key) for key in UNSCALED_ROPE_KEYS})
    for key in ("rope_parameters", "rope_scaling"):
        given = config.get(key) or {}
        part = _without_nulls(given) | ({"truncate": False} if given.get("truncate", True) is None else {})
        rope |= {"rope_type": part.pop("type")} | part if "type" in part else part
    return rope


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _check_numbers(values: dict[str, Any]) -> None:
    for key in COUNTS:
        if key in values and (type(values[key]) is not int or values[key] < 1):
            raise StartupError(f"The config's {key} must be a positive whole number, not {values[key]!r}.")
    for key, value in (values | values["rope_parameters"]).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise StartupError(f"The config's {key} must be a finite number, not {value}.")
    if values.get("num_attention_heads", 0) % values.get("num_key_value_heads", 1):
        raise StartupError("The config's num_key_value_heads must divide its num_attention_heads.")
    if values.get("num_experts_per_tok", 0) > values.get("num_experts", math.inf):
        raise StartupError("The config's num_experts_per_tok is more than its number of experts.")
