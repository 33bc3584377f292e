"""What a config says about quantisation.

Loading trusts each module's own tensors, and takes only block sizes from here. The rules predict
the formats where there are no tensors to look at: for dummy weights, and for `moeserve inspect`.
"""

import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal

from moeserve.errors import StartupError


@dataclass(frozen=True)
class Scheme:
    """How one module is stored."""

    kind: Literal["dense", "fp8", "nvfp4", "mxfp4"] = "dense"
    block: tuple[int, int] | None = None  # of FP8 scales; None is one for each output, or for the tensor
    power_of_two: bool = False
    calibrated: bool = False  # NVFP4 that brings a scale for its inputs


DENSE = Scheme()
BLOCK_FP8 = Scheme("fp8", (128, 128))
ROW_FP8 = Scheme("fp8")
NVFP4 = Scheme("nvfp4")
MXFP4 = Scheme("mxfp4")

# Glob patterns, or `re:` and a regular expression, with the scheme of the modules that they match.
Rule = tuple[Sequence[str], Scheme]

EVERY_MODULE = ("*",)
# Small or sensitive projections that publishers leave unquantised, and often leave off their lists.
KEPT_DENSE = (
    r"re:(.*\.)?(lm_head|head|gate|router|eh_proj|fc|in_proj_(a|b|ba)|shared_expert_gate|weights_proj)$",
    "*.compressor.*",
    "*.attn.indexer.wk",
    "*hyper_connection*",
)
# Red Hat's patterns for DeepSeek V4 use vLLM's name for two projections that it fuses.
FUSED_PROJECTION = "fused_wqa_wkv", r"(?<=attn\.)(wq_a|wkv)"
MODELOPT_ALGORITHMS = {
    "FP8": ROW_FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": ROW_FP8,
    "FP8_PB_WO": BLOCK_FP8,
    "FP8_BLOCK_SCALES": BLOCK_FP8,
    "MXFP8": Scheme("fp8", (1, 32), power_of_two=True),
    "NVFP4": Scheme("nvfp4", calibrated=True),
    "W4A16_NVFP4": NVFP4,
    "MXFP4": MXFP4,
}
# The keys that declare an n-gram table's format, each with the table's name and its values' schemes.
TABLE_FORMATS = {
    "engram_embed_quant": ("*.engram.embed", {"fp8": Scheme("fp8", (32, 32), True), "mxfp4": MXFP4}),
    "ple_embedding_dtype": ("*.ngram_embedding", {"float8_e4m3fn": ROW_FP8, "nvfp4": NVFP4}),
}
# Values of --quantization that quantise a checkpoint while it loads.
WHILE_LOADING = {
    "fp8": BLOCK_FP8,
    "fp8_per_block": BLOCK_FP8,
    "fp8_per_channel": ROW_FP8,
    "fp8_per_tensor": ROW_FP8,
    "ptpc_fp8": ROW_FP8,
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
}
# vLLM's values that only say which tool wrote the checkpoint.
WRITERS = {
    "compressed-tensors": "compressed-tensors",
    "compressed_tensors": "compressed-tensors",
    "deepseek_v4_fp8": "fp8",
    "modelopt": "modelopt",
    "modelopt_fp4": "modelopt",
    "modelopt_fp8": "modelopt",
    "modelopt_mixed": "modelopt",
    "modelopt_mxfp8": "modelopt",
}


@dataclass(frozen=True)
class Quantization:
    method: str = "none"  # fp8, compressed-tensors or modelopt
    rules: tuple[Rule, ...] = ()  # the first that matches a module decides
    while_loading: bool = False  # the files are unquantised, and the rules say what to make of them
    tables: tuple[Rule, ...] = ()  # for n-gram tables; these come before the other rules

    @property
    def fp8_blocks(self) -> list[tuple[int, int]]:
        return list(dict.fromkeys(scheme.block for _, scheme in self.rules if scheme.block))

    @property
    def power_of_two(self) -> bool:
        return any(scheme.power_of_two for _, scheme in self.rules)

    @property
    def fp8_for_mxfp4(self) -> bool:
        """DeepSeek trains its MXFP4 experts on FP8 inputs. Other MXFP4 weights take unquantised ones."""
        return self.method == "fp8" and self.power_of_two

    def with_flag(self, flag: str | None) -> "Quantization":
        """What --quantization makes of this checkpoint."""
        if flag is None or (flag := flag.lower()) in ("auto", "none"):
            return self
        if flag not in WHILE_LOADING and flag not in WRITERS:
            raise StartupError(
                f"--quantization {flag} is not supported: fp8 and nvfp4 quantise while loading, "
                "and a quantised checkpoint needs no flag."
            )
        scheme = WHILE_LOADING.get(flag)
        if scheme and self.method == "none":
            return Quantization(flag, ((KEPT_DENSE, DENSE), (EVERY_MODULE, scheme)), while_loading=True)
        if WRITERS.get(flag) == self.method or (scheme and any(scheme.kind == s.kind for _, s in self.rules)):
            return self
        found = "not quantised" if self.method == "none" else f"already quantised as {self.method}"
        raise StartupError(
            f"--quantization {flag} does not fit this checkpoint, which is {found}: drop the flag."
        )

    def schemes(self, rename: Callable[[str], str] = str) -> Callable[[str], Scheme]:
        """A function from a module's name to its scheme. `rename` turns the config's names into ours."""
        rules = [(_matcher(patterns, rename), scheme) for patterns, scheme in self.tables + self.rules]
        return lambda module: next((scheme for matches, scheme in rules if matches(module)), DENSE)


def _matcher(patterns: Sequence[str], rename: Callable[[str], str]) -> Callable[[str], bool]:
    # Aliases are written for tensors, so a module's name goes through them with a dot after it.
    globs = {rename(f"{pattern}.").removesuffix(".") for pattern in patterns if not pattern.startswith("re:")}
    expressions = [pattern.removeprefix("re:") for pattern in patterns if pattern.startswith("re:")]
    expressions += [fnmatch.translate(pattern) for pattern in globs if "*" in pattern]
    try:
        compiled = [re.compile(expression) for expression in expressions]
    except re.error as error:
        raise StartupError(
            f"The quantisation config has a bad pattern, {error.pattern!r}: {error}."
        ) from None

    def matches(module: str) -> bool:
        lineage = accumulate(module.split("."), lambda parent, child: f"{parent}.{child}")
        return not globs.isdisjoint(lineage) or any(expression.match(module) for expression in compiled)

    return matches


def read_quantization(config: dict[str, Any], side_file: dict[str, Any]) -> Quantization:
    """From config.json and ModelOpt's hf_quant_config.json. Refuses, by name, what cannot be served."""
    declared = config.get("quantization_config") or config.get("compression_config") or {}
    found = _read_method(config, declared, side_file)
    for key, (table, schemes) in TABLE_FORMATS.items():
        if (value := (config | declared).get(key)) is not None:
            if value not in schemes:
                raise StartupError(
                    f"The config's {key} is {value}: only {' and '.join(schemes)} are supported."
                )
            found = replace(found, tables=(*found.tables, ((table,), schemes[value])))
    return found


def _read_method(config: dict[str, Any], declared: dict[str, Any], side_file: dict[str, Any]) -> Quantization:
    modelopt = {**declared, **declared.get("quantization", {}), **side_file.get("quantization", side_file)}
    method = str(declared.get("quant_method", "modelopt" if modelopt else "none")).lower()
    if method == "none":
        return Quantization()
    if method == "fp8":
        return Quantization("fp8", (*_modelopt_layers(modelopt), *_native_rules(config | declared)))
    if method.startswith("modelopt"):
        return Quantization("modelopt", _modelopt_rules(modelopt))
    if WRITERS.get(method) == "compressed-tensors":
        return Quantization("compressed-tensors", _compressed_tensors_rules(declared))
    raise StartupError(
        f"This checkpoint is quantised with {method}, which is not supported: "
        "use an FP8, NVFP4 or BF16 copy of the model."
    )


def _native_rules(settings: dict[str, Any]) -> list[Rule]:
    if (fmt := settings.get("fmt", "e4m3")) not in ("e4m3", "float8_e4m3fn"):
        raise StartupError(f"This checkpoint's FP8 type is {fmt}, and only e4m3 is supported.")
    size = settings.get("weight_block_size")
    scheme = Scheme("fp8", _block(size) if size else None, settings.get("scale_fmt") == "ue8m0")
    ignored = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or ()
    fp4_experts = [(("*.experts.*",), MXFP4)] if settings.get("expert_dtype") == "fp4" else []
    return [((*ignored, *KEPT_DENSE), DENSE), *fp4_experts, (EVERY_MODULE, scheme)]


def _modelopt_rules(settings: dict[str, Any]) -> tuple[Rule, ...]:
    algorithm = settings.get("quant_algo")
    if algorithm is None or str(algorithm).upper() == "MIXED_PRECISION":  # None: only the cache is quantised
        return tuple(_modelopt_layers(settings))
    ignored = (*(settings.get("exclude_modules") or ()), *(settings.get("ignore") or ()))
    return (ignored, DENSE), (EVERY_MODULE, _modelopt_scheme(algorithm))


def _modelopt_layers(settings: dict[str, Any]) -> list[Rule]:
    modules: dict[Scheme, list[str]] = {}
    for module, entry in (settings.get("quantized_layers") or {}).items():
        modules.setdefault(_modelopt_scheme(entry.get("quant_algo")), []).append(module)
    return [(names, scheme) for scheme, names in modules.items()]


def _modelopt_scheme(algorithm: Any) -> Scheme:
    if scheme := MODELOPT_ALGORITHMS.get(str(algorithm).upper()):
        return scheme
    raise StartupError(
        f"ModelOpt's {algorithm} is not supported: use one of {', '.join(MODELOPT_ALGORITHMS)}."
    )


def _compressed_tensors_rules(settings: dict[str, Any]) -> tuple[Rule, ...]:
    if _has_run_time_transform(settings.get("transform_config") or {}):
        raise StartupError("This checkpoint's transform_config rotates activations, which is not supported.")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise StartupError(f"This checkpoint is stored as {sparsity}, and sparse weights are not supported.")
    named: list[Rule] = []
    by_class: list[Rule] = []
    for group in (settings.get("config_groups") or {}).values():
        if group.get("weights"):
            scheme, targets = _compressed_tensors_scheme(group), group.get("targets") or ()
            named.append(([target.replace(*FUSED_PROJECTION) for target in targets], scheme))
            by_class += [(EVERY_MODULE, scheme)] * ("Linear" in targets)
    return (settings.get("ignore") or (), DENSE), *named, *by_class


def _has_run_time_transform(transforms: dict[str, Any]) -> bool:
    """Transforms at the other locations were folded into the weights."""
    uses = (use for group in transforms.get("config_groups", {}).values() for use in group.get("apply", ()))
    return any(use.get("location") not in ("weight_input", "weight_output") for use in uses)


def _compressed_tensors_scheme(group: dict[str, Any]) -> Scheme:
    weights = group["weights"]
    number_type, bits, size = (
        weights.get("type", "int"),
        weights.get("num_bits", 8),
        weights.get("group_size"),
    )
    if number_type == "float" and weights.get("symmetric", True):
        if bits == 8 and weights.get("block_structure"):
            return Scheme("fp8", _block(weights["block_structure"]))
        if bits == 8:
            return Scheme("fp8", (1, size) if size and size > 0 else None)
        if bits == 4 and size == 16:
            return replace(NVFP4, calibrated=(group.get("input_activations") or {}).get("num_bits") == 4)
        if bits == 4 and size == 32:
            return MXFP4
    raise StartupError(
        f"This compressed-tensors checkpoint has {bits}-bit {number_type} weights, "
        "and only symmetric FP8, NVFP4 and MXFP4 are supported."
    )


def _block(size: Sequence[int] | str) -> tuple[int, int]:
    rows, columns = map(int, size.split("x") if isinstance(size, str) else size)
    if rows < 1 or columns < 1:
        raise StartupError(f"The quantisation config's block size, {rows}x{columns}, must be positive.")
    return rows, columns
