"""RoPE's table of angles, for each way in which checkpoints stretch it."""

import math

import msgspec
import torch
from torch import Tensor

from moeserve.errors import StartupError
from moeserve.layers.builder import Builder
from moeserve_kernels.formats.rope import Rope


class RopeConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A config's `rope_parameters`. Any other key there would change the angles, so it is refused."""

    rope_theta: float = 10000.0
    rope_type: str = "default"
    partial_rotary_factor: float = 1.0
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # For text, the three axes of multimodal RoPE move together, which makes it plain RoPE.
    mrope_section: tuple[int, ...] = ()
    mrope_interleaved: bool = False
    type: str | None = None  # an older name for `rope_type`, which transformers keeps beside it

    def __post_init__(self) -> None:
        if self.rope_theta <= 1 or self.factor <= 0:
            raise ValueError("rope_theta must be above 1, and factor above 0")
        if self.mscale_all_dim and self.rope_type not in ("yarn", "default"):
            raise ValueError("mscale_all_dim is supported only with YaRN")

    def yarn_gain(self, strength: float = 1.0) -> float:
        """YaRN's m: how much sharper attention must be over the stretched context."""
        return (
            1 + 0.1 * strength * math.log(self.factor)
            if self.rope_type == "yarn" and self.factor > 1
            else 1.0
        )


def build_rope(build: Builder, config: RopeConfig, dims: int, interleaved: bool = False) -> Rope:
    frequencies = 1 / config.rope_theta ** (torch.arange(0, dims, 2).float() / dims)
    stretched = _stretched_share(config, frequencies)
    frequencies = frequencies * (1 - stretched) + frequencies / config.factor * stretched
    device = build.target.device
    angles = torch.outer(torch.arange(build.max_positions, device=device).float(), frequencies.to(device))
    return Rope(torch.cat((angles.cos(), angles.sin()), dim=1) * _amplitude(config), interleaved)


def _stretched_share(config: RopeConfig, frequencies: Tensor) -> Tensor:
    """For each frequency: 0 to keep it, 1 to slow it by the whole factor."""
    match config.rope_type:
        case "default":
            return torch.zeros_like(frequencies)
        case "linear":
            return torch.ones_like(frequencies)
        case "yarn":
            return _yarn_ramp(config, len(frequencies))
        case "llama3":
            turns = config.original_max_position_embeddings * frequencies / (2 * math.pi)
            band = max(config.high_freq_factor - config.low_freq_factor, 1e-9)
            return ((config.high_freq_factor - turns) / band).clamp(0, 1)
    raise StartupError(
        f"RoPE scaling {config.rope_type!r} is not supported: use default, linear, yarn or llama3."
    )


def _yarn_ramp(config: RopeConfig, pairs: int) -> Tensor:
    def pair_making(turns: float) -> float:
        wavelength = config.original_max_position_embeddings / turns
        return pairs * math.log(wavelength / (2 * math.pi)) / math.log(config.rope_theta)

    low, high = pair_making(config.beta_fast), pair_making(config.beta_slow)
    if config.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return ((torch.arange(pairs) - low) / max(high - low, 1e-3)).clamp(0, 1)


def _amplitude(config: RopeConfig) -> float:
    if config.rope_type == "yarn" and config.attention_factor is not None:
        return config.attention_factor
    if config.mscale and config.mscale_all_dim:
        return config.yarn_gain(config.mscale) / config.yarn_gain(config.mscale_all_dim)
    return config.yarn_gain()
