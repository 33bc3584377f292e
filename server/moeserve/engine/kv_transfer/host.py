"""The host tier's memory, and the copies to and from it.

A page is spread over one tensor a layer. It is gathered into one block on the device, and a copy engine
moves the block: copies of a layer's few kilobytes reach a quarter of the link's speed, and a copying kernel
would take SMs from the steps. Each direction has its own stream.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from moeserve.engine.runner.state import Pools, Stack
from moeserve.engine.runner.transfer import CopyEvent, upload, zeros
from moeserve.errors import StartupError
from moeserve.scheduler.host_tier import HostCapacity
from moeserve.scheduler.transfers import Finished, Kind, Moves, Transfer

# A step's own small copies may queue behind one block, for about 0.6 ms.
BLOCK_BYTES = 32 * 2**20
MEASURED_BYTES = 128 * 2**20


class HostStack:
    """Host copies of one stack's entries, each with its layers together."""

    def __init__(self, stack: Stack, count: int) -> None:
        self._stack, self._device = stack, stack.rows.device
        width = stack.rows.shape[1]
        word = next(each for each in (torch.int64, torch.int16, torch.uint8) if width % each.itemsize == 0)
        self._rows = stack.rows.view(word)  # indexing moves one element a thread
        self._host = zeros((count, len(stack.pools), width // word.itemsize), word, torch.device("cpu"))
        self._at_once = max(BLOCK_BYTES // stack.entry_bytes, 1)
        if self._device.type == "cuda":  # torch's pinned allocator would round the size up to a power of two
            torch.cuda.check_error(
                torch.cuda.cudart().cudaHostRegister(self._host.data_ptr(), self._host.nbytes, 0)
            )

    def store(self, moves: Moves) -> None:
        for rows, places in self._blocks(moves.sources, moves.targets):
            block = self._rows.index_select(0, rows).view(len(places), *self._host.shape[1:])
            for in_block, on_host in _runs(places):
                self._host[on_host].copy_(block[in_block], non_blocking=True)

    def load(self, moves: Moves) -> None:
        for rows, places in self._blocks(moves.targets, moves.sources):
            block = self._rows.new_empty(len(places), *self._host.shape[1:])
            for in_block, on_host in _runs(places):
                block[in_block].copy_(self._host[on_host], non_blocking=True)
            self._rows.index_copy_(0, rows, block.flatten(0, 1))

    def close(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(self._host.data_ptr()))

    def _blocks(self, entries: list[int], places: list[int]) -> Iterator[tuple[Tensor, list[int]]]:
        """Each block's rows on the device and places on the host, in the host's order."""
        if entries:
            order, layers = np.argsort(places), np.arange(len(self._stack.pools)) * self._stack.entries
            (rows,) = upload(self._device, np.array(entries, np.int64)[order, None] + layers)
            places = sorted(places)
            for start in range(0, len(places), self._at_once):
                yield rows[start : start + self._at_once].flatten(), places[start : start + self._at_once]


def _runs(places: list[int]) -> Iterator[tuple[slice, slice]]:
    start = 0
    for end, place in enumerate(places, 1):
        if end == len(places) or places[end] != place + 1:
            yield slice(start, end), slice(places[start], place + 1)
            start = end


class HostMemory:
    def __init__(self, pools: Pools, device: torch.device, num_pages: int, num_snapshots: int) -> None:
        self._device = device
        try:
            self._pages = [HostStack(stack, num_pages) for stack in pools.pages]
            self._snapshots = [HostStack(stack, num_snapshots) for stack in pools.snapshots if num_snapshots]
        except (MemoryError, torch.cuda.CudaError) as error:
            raise StartupError(f"Cannot pin the host memory ({error}): lower --kv-offloading-size.") from None
        on_gpu = device.type == "cuda"
        # At a high priority, a gather need not wait for every block of a step's kernel.
        self._streams = {kind: torch.cuda.Stream(device, priority=-1) for kind in ("store", "load") if on_gpu}
        self._running: dict[str, deque[tuple[int, CopyEvent]]] = {"store": deque(), "load": deque()}
        self.capacity = self._measure(pools, num_pages, num_snapshots)

    @torch.inference_mode()
    def start(self, transfer: Transfer) -> None:
        copy = HostStack.store if transfer.kind == "store" else HostStack.load
        with self._beside_the_steps(transfer.kind):
            for host_stacks, moves in ((self._pages, transfer.pages), (self._snapshots, transfer.snapshots)):
                for host_stack in host_stacks:
                    copy(host_stack, moves)
            self._running[transfer.kind].append((transfer.id, CopyEvent(self._device)))

    def finished(self) -> list[Finished]:
        done = []
        for running in self._running.values():
            while running and running[0][1].passed():
                done.append(Finished(running.popleft()[0]))
        return done

    def close(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()
        for host_stack in self._pages + self._snapshots:
            host_stack.close()

    @contextmanager
    def _beside_the_steps(self, kind: str) -> Iterator[None]:
        if stream := self._streams.get(kind):
            stream.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(stream):
                yield
        else:
            yield

    def _measure(self, pools: Pools, num_pages: int, num_snapshots: int) -> HostCapacity:
        """Time some loads, which also warms both streams up. No page is in use yet."""

        def seconds(kind: Kind, pages: int, snapshots: int = 0) -> float:
            host, device = list(range(pages)), list(range(1, pages + 1))
            moves = Moves(device, host) if kind == "store" else Moves(host, device)
            began = time.perf_counter()
            self.start(Transfer(0, kind, moves, Moves([0] * snapshots, [0] * snapshots)))
            self._running[kind].pop()[1].wait()
            return time.perf_counter() - began

        def least(pages: int, snapshots: int = 0) -> float:
            return min(seconds("load", pages, snapshots) for _ in range(3))

        page_bytes = sum(stack.entry_bytes for stack in pools.pages)
        many = min(MEASURED_BYTES // max(page_bytes, 1) + 1, num_pages, pools.num_pages)
        seconds("store", many, min(num_snapshots, 1))
        start = least(0)
        snapshot = least(0, 1) - start if num_snapshots else 0.0
        return HostCapacity(num_pages, num_snapshots, start, (least(many) - start) / many, snapshot)
