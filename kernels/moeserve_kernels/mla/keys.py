"""Which cached rows each query of a launch attends to."""

from dataclasses import dataclass

from torch import Tensor

from moeserve_kernels.mla.formats import LatentCache


@dataclass(frozen=True)
class Keys:
    """With `slots`, `index` is a page table, and each sequence has `width` causal queries.

    Without, `index` lists rows for each token, and `counts` may cut the lists short.
    """

    cache: LatentCache
    index: Tensor  # int32, with contiguous rows
    counts: Tensor | None  # int32
    slots: Tensor | None = None
    width: int = 1
    extra_cache: LatentCache | None = None  # seen as well, through lists of its own
    extra_index: Tensor | None = None

    @property
    def extra_width(self) -> int:
        return 0 if self.extra_index is None else self.extra_index.shape[1]
