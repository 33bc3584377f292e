"""Refuses weights that hold an infinity or a NaN, with reductions that need no temporary copy."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moeserve.checkpoint.headers import Stored
from moeserve.errors import StartupError

E8M0_NAN = 0xFF


def require_finite(data: Tensor, sources: Sequence[Stored], exponents: bool = False) -> None:
    """`data` has an entry for each source along its first axis. With `exponents`, its bytes are E8M0."""
    if data.is_meta or not data.numel() or not (exponents or data.is_floating_point()):
        return
    rows = data.reshape(len(sources), -1)
    if exponents:
        damaged = rows.view(torch.uint8).amax(dim=1) == E8M0_NAN
    elif rows.dtype.itemsize == 1:  # the two NaNs are the largest signed byte and the largest unsigned one
        damaged = (rows.view(torch.int8).amax(dim=1) == 0x7F) | (rows.view(torch.uint8).amax(dim=1) == 0xFF)
    else:
        damaged = ~(rows.amax(dim=1).isfinite() & rows.amin(dim=1).isfinite())
    if found := damaged.nonzero().flatten().tolist():
        raise StartupError(f"{sources[found[0]].name} holds an infinity or a NaN, so it is damaged.")
