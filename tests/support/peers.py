"""Ranks for the peer-memory kernels within one process, and in a GPU's green contexts."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import torch

from moeserve_kernels.ops.peer.window import Window
from moeserve_kernels.runtime.cuda.compiler import checked


def windows(ranks, size, device, patience=20):
    memory = [torch.zeros(size, dtype=torch.uint8, device=device) for _ in range(ranks)]
    return joined(memory, patience)


def joined(memory, patience):
    addresses = [block.data_ptr() for block in memory]
    return [Window(rank, block, addresses, patience) for rank, block in enumerate(memory)]


def green_streams(count):
    """Streams that each have SMs of their own, and how many."""
    from cuda.bindings import driver

    torch.zeros(1, device="cuda")
    device = checked(driver.cuDeviceGet(torch.cuda.current_device()))
    whole = checked(driver.cuDeviceGetDevResource(device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    for each in 16, 8:  # a group must lie within a GPC to launch clusters, and GPCs differ in size
        status, parts, made, _ = driver.cuDevSmResourceSplitByCount(count, whole, 0, each)
        if made == count:
            break
    assert (status.value, made) == (0, count)
    streams = []
    for part in parts:
        description = checked(driver.cuDevResourceGenerateDesc([part], 1))
        default = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM.value
        context = checked(driver.cuGreenCtxCreate(description, device, default))
        non_blocking = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        stream = checked(driver.cuGreenCtxStreamCreate(context, non_blocking, 0))
        streams.append(torch.cuda.ExternalStream(int(stream)))
    return streams, each


def in_fresh_process(work, *args):
    """With a hardware queue for each stream, or a waiting rank could block the one that it waits for."""
    with (
        patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="32"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(work, *args).result()
