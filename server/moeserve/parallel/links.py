"""Chooses peer memory over NCCL where it proves itself on this node's links, and watches it for faults."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from moeserve.config.supervisor import SupervisorSettings
from moeserve.parallel.group import Group
from moeserve.parallel.link_checks import all_reduce_agrees, all_to_all_agrees
from moeserve.parallel.link_speeds import dispatch_is_faster, most_bytes_to_sum
from moeserve.parallel.peer_memory import LinkError, agreeing, map_window
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.ops.peer.all_reduce import PeerAllReduce
from moeserve_kernels.ops.peer.all_to_all import PeerAllToAll, TokenLayout
from moeserve_kernels.ops.peer.window import MOST_RANKS, Window
from moeserve_kernels.runtime.cuda.launch import hopper_refusal

log = logging.getLogger(__name__)

T = TypeVar("T", PeerAllReduce, PeerAllToAll)

# What the windows hold at once. Larger steps take several rounds.
ALL_REDUCE_ROWS = 512
# The experts' scratch memory grows with the slots, and with fewer they would fill their tiles less well.
DISPATCH_SLOTS = 32768
MOST_DISPATCH_ROWS = 8192  # the default step
CHECK_PATIENCE_SECONDS = 30
ADVICE = "`moeserve bench links` tests the links, and --disable-custom-all-reduce serves through NCCL."


def dispatch_rows(ranks: int, most_tokens: int | None) -> int:
    """How many tokens each of a node's ranks sends in one round, if none has more than `most_tokens`."""
    return min(DISPATCH_SLOTS // ranks, most_tokens or MOST_DISPATCH_ROWS, MOST_DISPATCH_ROWS)


@dataclass(frozen=True)
class Faults:
    """Each window's fault word, on its way to the host."""

    words: list[tuple[Window, Tensor]]
    of_nodes: Tensor | None = None  # a word from each node, if tokens cross them

    def check(self) -> None:
        """Call it once the copies have passed, and before the step's results are used."""
        for window, word in self.words:
            if fault := int(word):
                raise LinkError(f"In an exchange through peer memory, {window.explain(fault)}. {ADVICE}")
        for node, fault in enumerate([] if self.of_nodes is None else self.of_nodes.tolist()):
            if fault:
                why = self.words[-1][0].explain(fault) if self.words else "a packet was late or wrong"
                raise LinkError(f"In an exchange through peer memory on node {node}, {why}. {ADVICE}")


class Links:
    """The ranks of a group must ask for the same things in the same order. None means: use NCCL."""

    def __init__(
        self,
        deadlines: SupervisorSettings,
        dispatch_group: Group | None = None,
        most_tokens: int | None = None,
        races: bool = True,
    ) -> None:
        """Tokens may travel this way within `dispatch_group`. With `races`, NCCL serves if it is faster."""
        self.fallbacks: dict[str, str] = {}  # why each exchange that takes NCCL does
        self._deadlines, self._races = deadlines, races
        self._dispatch_group, self._most_tokens = dispatch_group, most_tokens
        self._windows: list[Window] = []
        self._nodes: tuple[Group, torch.device] | None = None
        self._all_to_alls: dict[TokenLayout, PeerAllToAll | None] = {}

    @property
    def carry_tokens(self) -> bool:
        """Whether every layer that was built dispatches through peer memory within its node."""
        return bool(self._all_to_alls) and all(self._all_to_alls.values())

    @property
    def held_bytes(self) -> int:
        return sum(window.memory.nbytes for window in self._windows)

    def all_reduce(self, group: Group, target: Target) -> PeerAllReduce | None:
        def build(window: Window) -> PeerAllReduce:
            return PeerAllReduce(window, target, ALL_REDUCE_ROWS)

        def wins(peers: PeerAllReduce, group: Group, target: Target) -> bool:
            peers.most_bytes = most = most_bytes_to_sum(peers, group, target)
            if 0 < most < math.inf and group.rank == 0:
                log.info("NCCL is faster at sums of more than %.1f MiB, and takes those.", most / 2**20)
            return most > 0

        size = PeerAllReduce.window_bytes(group.size, ALL_REDUCE_ROWS)
        return self._open("All-reduce", group, target, size, build, all_reduce_agrees, wins)

    def all_to_all(
        self, target: Target, top_k: int, channels: int, format: Fp8Format | None
    ) -> PeerAllToAll | None:
        if (group := self._dispatch_group) is None:
            return None
        layout = TokenLayout(
            group.size, dispatch_rows(group.size, self._most_tokens), top_k, channels, format
        )

        def build(window: Window) -> PeerAllToAll:
            return PeerAllToAll(window, target, layout)

        if layout not in self._all_to_alls:
            self._all_to_alls[layout] = self._open(
                "Dispatch", group, target, layout.window_bytes, build, all_to_all_agrees, dispatch_is_faster,
                layout.refusal,
            )  # fmt: skip
        return self._all_to_alls[layout]

    def share_faults(self, across_nodes: Group, device: torch.device) -> None:
        """A node serves other nodes' tokens too, and a fault reaches only its own ranks' windows."""
        self._nodes = across_nodes, device

    def start(self) -> None:
        """From now on a wait ends well before the watchdog would, so that the error names the peer."""
        for window in self._windows:
            window.set_patience(self._deadlines.watchdog_timeout / 2)

    def faults(self) -> Faults:
        """As of the work queued so far. It does not wait. Every rank calls it once a step."""
        words = [(window, window.fault.to("cpu", non_blocking=True)) for window in self._windows]
        if self._nodes is None:
            return Faults(words)
        group, device = self._nodes
        own = torch.zeros(group.size, dtype=torch.int64, device=device)  # a node may have no window
        for window in self._windows:
            own = own.maximum(window.fault)
        return Faults(words, group.all_to_all(own)().to("cpu", non_blocking=True))

    def _open(
        self,
        name: str,
        group: Group,
        target: Target,
        size: int,
        build: Callable[[Window], T],
        agrees: Callable[[T, Group, Target], bool],
        wins: Callable[[T, Group, Target], bool],
        refusal: str | None = None,
    ) -> T | None:
        group, level = replace(group, peers=None), logging.INFO
        if group.size > MOST_RANKS:
            refusal = f"takes {MOST_RANKS} ranks at most"
        try:
            with agreeing(group, target.device):
                if refusal := refusal or hopper_refusal(target):
                    raise LinkError(refusal)
            level = logging.WARNING
            with ExitStack() as held:
                window = map_window(group, target.device, size, CHECK_PATIENCE_SECONDS, held)
                peers = build(window)
                with agreeing(group, target.device):
                    same = agrees(peers, group, target)
                    # A race's winner could change between runs, and with it the order of a sum.
                    races = self._races and not (group.through_host or group.ordered)
                    slower = races and not wins(peers, group, target)
                    if fault := int(window.fault):
                        raise LinkError(window.explain(fault))
                    if not same:
                        raise LinkError("its results differ from NCCL's")
                if slower:
                    level = logging.INFO
                    raise LinkError("it is slower on these links")
                held.pop_all()  # it lasts as long as the process
        except LinkError as error:
            self.fallbacks[name] = str(error)
            log.log(level, "%s takes NCCL, and not peer memory: %s.", name, error)
            return None
        finally:
            torch.cuda.empty_cache()
        if group.rank == 0:
            log.info("%s goes through peer memory, which matched NCCL on %d ranks.", name, group.size)
        window.set_patience(self._deadlines.startup_timeout)  # a peer may still be compiling
        self._windows.append(window)
        return peers
