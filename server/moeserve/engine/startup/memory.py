"""How many bytes a rank may still spend on its caches."""

from collections.abc import Callable
from pathlib import Path

import psutil
import torch

GIB = 2**30
# The CPU's memory is shared with everything else on the machine.
CPU_SHARE = 0.5
CPU_MOST = 8 * GIB
# Left free on a GPU whatever the settings, for the driver's own needs.
GPU_MARGIN = GIB // 2


class Memory:
    """Create it before the weights are loaded."""

    def __init__(self, device: torch.device, utilization: float, ranks_on_device: int, held: int = 0) -> None:
        """The rank has `held` bytes already."""
        self._device, self._utilization, self._ranks = device, utilization, ranks_on_device
        self._free_at_start = (
            self._gpu_free_and_total()[0] + held * ranks_on_device if device.type == "cuda" else 0
        )

    def spare(self) -> int:
        if self._device.type != "cuda":
            return min(int(host_available() * CPU_SHARE / self._ranks), CPU_MOST)
        free, total = self._gpu_free_and_total()
        # The second also counts what torch did not allocate, such as NCCL's buffers.
        used = max(torch.cuda.memory_reserved(self._device), (self._free_at_start - free) // self._ranks)
        return min(int(total * self._utilization / self._ranks) - used, (free - GPU_MARGIN) // self._ranks)

    def peak(self, work: Callable[[], None]) -> int:
        """The most GPU memory that `work` holds beyond what is held now."""
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        before = torch.cuda.memory_reserved(self._device)
        work()
        return torch.cuda.max_memory_reserved(self._device) - before

    def _gpu_free_and_total(self) -> tuple[int, int]:
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self._device)
        # On a GPU that shares the host's memory, CUDA counts the page cache as used, and loading fills that.
        return host_available() if torch.cuda.get_device_properties(
            self._device
        ).is_integrated else free, total


def host_available() -> int:
    """Within a container's limit, which the kernel's own figure ignores."""
    available = psutil.virtual_memory().available
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):  # no such group, or the word "max"
        return available
    return min(available, limit - psutil.Process().memory_info().rss)
