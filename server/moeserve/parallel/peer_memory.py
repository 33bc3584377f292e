"""Maps a block of each rank's GPU memory into every rank of a node, by CUDA's IPC handles.

torch's symmetric memory maps a block in one collective call, so a rank that failed inside it would leave the
others waiting there. Each call here fails on its own rank, and all can then agree to fall back.
"""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import torch

from moeserve.parallel.group import Group
from moeserve_kernels.ops.peer.window import Window
from moeserve_kernels.runtime.cuda.compiler import CudaError, checked

HANDLE_BYTES = 64


class LinkError(Exception):
    """An exchange through peer memory failed, or could not be set up."""


@contextmanager
def agreeing(group: Group, device: torch.device) -> Iterator[None]:
    """If the block fails on any rank, it fails on all."""
    reason = None
    try:
        yield
    except (CudaError, LinkError) as error:
        reason = str(error)
    failed = group.all_gather(torch.tensor([int(reason is not None)], device=device)).flatten().tolist()
    if any(failed):
        raise LinkError(reason or f"it failed on rank {failed.index(1)}")


def map_window(group: Group, device: torch.device, size: int, patience: float, held: ExitStack) -> Window:
    """Every rank of the group calls it. Closing `held`, also on every rank, frees the memory."""
    from cuda.bindings import driver

    with agreeing(group, device):
        own = checked(driver.cuMemAlloc(size))
        held.callback(driver.cuMemFree, own)
        array = {"data": (int(own), False), "shape": (size,), "typestr": "|u1", "version": 2}
        memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=device).zero_()
        torch.cuda.synchronize(device)
        handle = checked(driver.cuIpcGetMemHandle(own))
    exported = torch.tensor(list(ctypes.string_at(handle.getPtr(), HANDLE_BYTES)), device=device)
    handles, addresses = group.all_gather(exported).tolist(), []
    held.callback(lambda: group.all_gather(exported).cpu())  # a barrier, so that all unmap before any frees
    with agreeing(group, device):
        for rank, theirs in enumerate(handles):
            address = own
            if rank != group.rank:
                ctypes.memmove(handle.getPtr(), bytes(theirs), HANDLE_BYTES)
                flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
                address = checked(driver.cuIpcOpenMemHandle(handle, flags.value))
                held.callback(driver.cuIpcCloseMemHandle, address)
            addresses.append(int(address))
    return Window(group.rank, memory, addresses, patience)
