"""The same text through transformers, in float32 on the CPU."""

from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from moeserve.checkpoint.catalog import Catalog
from moeserve.checkpoint.formats import BYTES, FLOATS, HOST, PARTS, SCALES
from moeserve.checkpoint.quantization import Quantization
from moeserve.checkpoint.stored import StoredWeights
from moeserve.engine.startup.memory import GIB, host_available
from moeserve_kernels.core.target import Target

# Float32 weights, and as much again while transformers regroups them.
BYTES_PER_PARAMETER = 8


class NoOracleError(Exception):
    """Says why transformers cannot run this checkpoint here."""


@torch.no_grad()
def transformers_logprobs(catalog: Catalog, quantization: Quantization, tokens: Sequence[int]) -> Tensor:
    """It is given our dequantised weights, since it misreads several formats without an error."""
    if not find_spec("transformers"):
        raise NoOracleError("it is not installed")
    parameters = sum(one.numel * (2 if one.dtype in BYTES else 1) for one in catalog.tensors.values())
    if (needed := parameters * BYTES_PER_PARAMETER) > host_available():
        raise NoOracleError(f"it would need {needed / GIB:.0f} GiB of host memory")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(catalog.folder, trust_remote_code=False)
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        text_config = config.get_text_config()
        model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(text_config)]
        model, report = model_class.from_pretrained(
            None,
            config=text_config,
            state_dict=_dequantized(catalog, quantization),
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
        if missing := report["missing_keys"]:
            raise ValueError(f"no tensor becomes {min(missing)}")
        return model(torch.tensor([list(tokens)]), use_cache=False).logits[0].log_softmax(dim=-1)
    except Exception as error:  # it may lack the family, or know it under other names
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise NoOracleError(f"it cannot run this checkpoint ({reason})") from None


def _dequantized(catalog: Catalog, quantization: Quantization) -> dict[str, Tensor]:
    """Under the files' names, less the prefix of a text model inside a multimodal one."""
    tensors = {}
    with closing(StoredWeights(catalog, quantization, Target(HOST).exact())) as source:
        for name, stored in catalog.tensors.items():
            module, _, part = name.rpartition(".")
            key = (name if "language_model." in stored.name else stored.name).removesuffix("_packed")
            parts = catalog.module(module)
            if part not in PARTS or not parts.find(SCALES) or parts.values.dtype in FLOATS:
                dtype = torch.float32 if stored.dtype in FLOATS else stored.dtype
                tensors[key] = source.tensor(name, stored.shape, dtype)
            elif stored is parts.values:
                outputs, inputs = stored.shape
                tensors[key] = source.linear(
                    module, (outputs, inputs * (1 + (stored.dtype in BYTES)))
                ).dequantize()
    return tensors
