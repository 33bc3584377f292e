"""Reads pages and snapshots from a prefill worker's caches straight into this rank's, with NIXL."""

import os
import queue
import threading
import uuid
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec import Struct

from moeserve.engine.kv_transfer.regions import Mismatch, Region, RegionPair, match, regions_of
from moeserve.engine.runner.state import Pools
from moeserve.engine.runner.transfer import CopyEvent
from moeserve.errors import StartupError
from moeserve.scheduler.transfers import Finished, Transfer

POLL_SECONDS = 0.0005


class RankManifest(Struct):
    agent: bytes  # NIXL's own description of it
    memory: str
    device: int
    regions: list[Region]


@dataclass
class RemoteRank:
    """One rank of a prefill worker, and what this rank reads from it."""

    agent: Any
    manifest: RankManifest
    spans: list[RegionPair]


@dataclass
class Pull:
    transfer: Transfer
    targets_free: CopyEvent
    handles: list[Any] | None = None  # None until it starts
    errors: list[Exception] = field(default_factory=list)


class NixlPuller:
    """One thread makes every call to NIXL, so that no step waits for a connection."""

    def __init__(self, pools: Pools, device: torch.device, rank: int, ranks: int, local_only: bool) -> None:
        self._device, self._rank, self._ranks = device, rank, ranks
        self._agent = _new_agent(local_only)
        memory, index = ("VRAM", device.index or 0) if device.type == "cuda" else ("DRAM", 0)
        self._agent.register_memory([stack.rows for stack in (*pools.pages, *pools.snapshots)])
        self._own = RankManifest(self._agent.get_agent_metadata(), memory, index, regions_of(pools))
        self.manifest = msgspec.msgpack.encode(self._own)
        self._workers: dict[bytes, list[RemoteRank]] = {}  # by manifest
        self._new: queue.SimpleQueue[Pull | None] = queue.SimpleQueue()
        self._finished: deque[Finished] = deque()
        self._thread = threading.Thread(target=self._work, name="nixl", daemon=True)
        self._thread.start()

    def start(self, transfer: Transfer) -> None:
        self._new.put(Pull(transfer, CopyEvent(self._device)))

    def finished(self) -> list[Finished]:
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def close(self) -> None:
        self._new.put(None)
        self._thread.join()

    def _work(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        pulls: list[Pull] = []
        while True:
            try:
                if (new := self._new.get(timeout=POLL_SECONDS if pulls else None)) is None:
                    return
                pulls.append(new)
            except queue.Empty:
                pass
            for pull in [pull for pull in pulls if self._advance(pull)]:
                pulls.remove(pull)
                self._end(pull, pulls)

    def _advance(self, pull: Pull) -> bool:
        """True once nothing can write to its targets any more, whether or not it failed."""
        if pull.handles is None:
            if not pull.targets_free.passed():
                return False
            pull.handles = []
            try:
                for source in self._sources(pull.transfer.manifest):
                    self._post(pull.transfer, source, pull.handles)
            except Exception as error:  # NIXL's errors have no base class of their own
                pull.errors.append(error)
        for handle in list(pull.handles):
            try:
                if (state := self._agent.check_xfer_state(handle)) == "PROC":
                    continue
                if state != "DONE":
                    pull.errors.append(ConnectionError("NIXL reported an error"))
            except Exception as error:
                pull.errors.append(error)
            pull.handles.remove(handle)  # which releases it
        return not pull.handles

    def _end(self, pull: Pull, others: list[Pull]) -> None:
        transfer, error = pull.transfer, next(iter(pull.errors), None)
        reason = None if error is None else str(error) or type(error).__name__
        self._finished.append(Finished(transfer.id, reason, isinstance(error, Mismatch)))
        if error and all(other.transfer.manifest != transfer.manifest for other in others):
            for source in self._workers.pop(transfer.manifest, []):  # the next pull connects afresh
                try:
                    self._agent.remove_remote_agent(source.agent)
                except Exception:
                    continue  # NIXL has already dropped a peer that disconnected

    def _sources(self, manifest: bytes) -> list[RemoteRank]:
        if manifest not in self._workers:
            parts = msgspec.msgpack.decode(manifest, type=list[bytes])
            ranks = [msgspec.msgpack.decode(part, type=RankManifest) for part in parts]
            nearest = self._rank * len(ranks) // self._ranks
            self._workers[manifest] = [
                RemoteRank(self._agent.add_remote_agent(ranks[rank].agent), ranks[rank], spans)
                for rank, spans in match(self._own.regions, [each.regions for each in ranks], nearest).items()
            ]
        return self._workers[manifest]

    def _post(self, transfer: Transfer, source: RemoteRank, handles: list[Any]) -> None:
        ours, theirs = [], []
        for span in source.spans:
            moves = transfer.pages if span.ours.paged else transfer.snapshots
            ours.append(_descriptors(span.ours, moves.targets, span.size, self._own.device))
            theirs.append(_descriptors(span.theirs, moves.sources, span.size, source.manifest.device))
        if any(map(len, ours)):
            targets = self._agent.get_xfer_descs(np.concatenate(ours), self._own.memory)
            sources = self._agent.get_xfer_descs(np.concatenate(theirs), source.manifest.memory)
            handle = self._agent.initialize_xfer("READ", targets, sources, source.agent)
            self._agent.transfer(handle)
            handles.append(handle)


def _descriptors(region: Region, entries: list[int], size: int, device: int) -> np.ndarray:
    rows = np.empty((len(entries), 3), np.uint64)
    rows[:, 0], rows[:, 1:] = region.address + np.array(entries, np.int64) * region.stride, (size, device)
    return rows


def _new_agent(local_only: bool) -> Any:
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    if local_only:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")  # or UCX would listen on every interface
    try:
        from nixl_cu13 import nixl_agent, nixl_agent_config
    except ImportError:
        raise StartupError(
            "NixlConnector needs NIXL: pip install '.[nixl]' in moeserve's checkout."
        ) from None
    return nixl_agent(uuid.uuid4().hex, nixl_agent_config())
