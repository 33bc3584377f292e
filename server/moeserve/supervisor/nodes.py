"""The links between the supervisors of several nodes. Each other node has one to node 0."""

import asyncio
import contextlib
import hmac
import logging
import secrets
import socket
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

import msgspec

from moeserve.config import Settings
from moeserve.errors import StartupError
from moeserve.ipc import messages
from moeserve.ipc.wiring import NODE_PORT_OFFSET, Network, Wiring, local_wiring, network_wiring, ranks_of_node
from moeserve.parallel.network import NoRoute, route_to
from moeserve.supervisor.fingerprint import fingerprint
from moeserve.supervisor.keys import NONCE_BYTES, NodeKeys
from moeserve.supervisor.watch import Deadline, Watch

logger = logging.getLogger(__name__)

RETRY_SECONDS = 0.25
CONNECT_SECONDS = 5
FLUSH_SECONDS = 1
GREETING_SECONDS = 30
# These may differ between nodes: they name a place on one machine.
LOCAL_FLAGS = (
    *("model", "download_dir", "tokenizer", "node_rank", "master_addr"),
    *("expert_placement", "record_expert_load"),
)


class NodeLink:
    """Both ends beat. Silence, a break, or the other's failure is a failure here too."""

    def __init__(self, name: str, writer: asyncio.StreamWriter, watch: Watch, seconds: float) -> None:
        self.ready: asyncio.Future[messages.Ready] = asyncio.Future()
        self.roster: asyncio.Future[messages.Roster] = asyncio.Future()
        self.stopped = asyncio.Event()
        self.drained = asyncio.Event()
        self.host: str = writer.get_extra_info("peername")[0]
        self.own_address: str = writer.get_extra_info("sockname")[0]
        self._writer = writer
        self._watch = watch
        self._deadline = Deadline(name, seconds, f"was silent for {seconds:g} s (--watchdog-timeout)")

    def tell(self, note: messages.Note) -> None:
        if not self._writer.is_closing():
            self._writer.write(messages.encode(note))

    async def keep(self, reader: asyncio.StreamReader, *, leads: bool) -> None:
        self._watch.deadlines.append(self._deadline)
        beating = asyncio.create_task(self._beat())
        async for note in messages.read_notes(reader):
            self._deadline.waited = 0
            if isinstance(note, messages.Ready) and not self.ready.done():
                self.ready.set_result(note)
            elif isinstance(note, messages.Roster) and not self.roster.done():
                self.roster.set_result(note)
            elif isinstance(note, messages.Stop):
                self.stopped.set()
                self._watch.stopping.set()
            elif isinstance(note, messages.Drain):
                self._watch.stopping.set()
            elif isinstance(note, messages.Drained):
                self.drained.set()
            elif isinstance(note, messages.Failed):
                self._watch.fail(note.reason)
        beating.cancel()
        if leads or not self.stopped.is_set():
            self._watch.fail(f"The connection to {self._deadline.name} was lost.")

    async def close(self, last: messages.Note) -> None:
        self.tell(last)
        self._writer.close()
        with contextlib.suppress(OSError):
            await asyncio.wait_for(self._writer.wait_closed(), FLUSH_SECONDS)

    async def _beat(self) -> None:
        while True:
            self.tell(messages.Beat())
            await asyncio.sleep(messages.BEAT_SECONDS)


class FirstNode:
    """Node 0, which is also what a lone machine is."""

    def __init__(self, settings: Settings, watch: Watch) -> None:
        self._settings = settings
        self._watch = watch
        self._links: dict[int, NodeLink] = {}
        self._others = range(1, settings.parallel.nnodes)
        self._complete = asyncio.Event()
        self._nonce = secrets.token_bytes(NONCE_BYTES)

    async def api_wiring(self, run_dir: Path) -> Wiring:
        """The API processes' wiring. They start before the other nodes have joined."""
        settings = self._settings
        self._wiring = local_wiring(settings, run_dir)
        if self._others:
            self._keys = NodeKeys(settings.api.api_key)
            self._network = Network(await self._own_address(), self._keys.curve_secret(self._nonce))
            self._wiring = network_wiring(settings, [], settings.api.api_server_count, self._network)
        return self._wiring

    async def meet(self) -> None:
        if not self._others:
            return
        port = self._settings.parallel.master_port + NODE_PORT_OFFSET
        seconds = self._settings.supervisor.join_timeout
        try:
            listener = socket.create_server((self._network.own_address, port))
        except OSError as error:
            raise StartupError(f"Cannot listen for other nodes on port {port}: {error.strerror}.") from error
        server = await asyncio.start_server(self._greet, sock=listener)
        logger.info("Waiting for the other nodes at %s:%d", self._network.own_address, port)
        try:
            await asyncio.wait_for(self._complete.wait(), seconds)
        except TimeoutError:
            absent = " and ".join(self._name(node) for node in self._others if node not in self._links)
            raise StartupError(
                f"Waited {seconds:g} s in vain for {absent} to join (--join-timeout)."
            ) from None
        finally:
            server.close()

    async def rank_wiring(self, folder: Path) -> Wiring:
        """Wait until every node has the checkpoint, so that no rank waits for a download elsewhere."""
        if not self._others:
            return self._wiring
        ours = await asyncio.to_thread(fingerprint, self._settings, folder)
        for node, link in self._links.items():
            theirs = (await asyncio.shield(link.ready)).fingerprint
            if different := [name for name in ours if theirs.get(name) != ours[name]]:
                raise StartupError(f"Node {node} and node 0 do not have the same {' or '.join(different)}.")
        hosts = [self._links[node].host for node in self._others]
        roster = messages.Roster(hosts, self._settings.api.api_server_count, self._nonce)
        for link in self._links.values():
            link.tell(roster)
        return _wiring_of(roster, self._settings, self._network)

    async def drain(self, own_apis: Awaitable[None]) -> None:
        """Every rank must keep working until the last node has finished its open requests."""
        serving = list(self._links.values()) if self._settings.parallel.data_parallel_hybrid_lb else []
        for link in serving:
            link.tell(messages.Drain())
        await own_apis
        for link in serving:
            await link.drained.wait()

    async def close(self, last: messages.Note) -> None:
        await asyncio.gather(*(link.close(last) for link in self._links.values()))

    async def _own_address(self) -> str:
        parallel = self._settings.parallel
        give_up_at = asyncio.get_running_loop().time() + self._settings.supervisor.join_timeout
        warned = False
        while True:
            try:
                return route_to(parallel.master_addr, parallel.master_port, socket.AF_INET)[1]
            except NoRoute as error:  # a new pod's name takes a while to become known
                if asyncio.get_running_loop().time() > give_up_at:
                    raise
                if not warned:
                    logger.warning("%s Trying again until --join-timeout.", error)
                    warned = True
            await asyncio.sleep(RETRY_SECONDS)

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonce = secrets.token_bytes(NONCE_BYTES)
        writer.write(messages.encode(messages.Challenge(nonce)))
        join = await _first_note(reader)
        if not isinstance(join, messages.Join):
            writer.close()  # a port scan, or a probe
            return
        link = NodeLink(
            self._name(join.node), writer, self._watch, self._settings.supervisor.watchdog_timeout
        )
        if problem := self._find_problem(join, nonce):
            logger.error("Refused a node at %s: %s", link.host, problem)
            await link.close(messages.Failed(problem))
            return
        self._links[join.node] = link
        if len(self._links) == len(self._others):
            self._complete.set()
        with contextlib.suppress(asyncio.CancelledError):  # asyncio logs a handler that is cancelled at exit
            await link.keep(reader, leads=True)

    def _find_problem(self, join: messages.Join, nonce: bytes) -> str | None:
        if not hmac.compare_digest(join.proof, self._keys.proof(nonce)):
            return "Every node needs the same --api-key as node 0, or none if that has none."
        for name, ours in shared_flags(self._settings).items():
            if (theirs := join.flags.get(name)) != ours:
                return f"--{name.replace('_', '-')} is {theirs} on node {join.node} but {ours} on node 0."
        if join.node not in self._others:
            return f"--node-rank must be from 1 to {self._others[-1]} on a node that joins."
        return f"Two machines were given --node-rank {join.node}." if join.node in self._links else None

    def _name(self, node: int) -> str:
        ranks = ranks_of_node(self._settings, node)
        span = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]} to {ranks[-1]}"
        return f"node {node} ({span})"


class OtherNode:
    def __init__(self, settings: Settings, watch: Watch) -> None:
        self._settings = settings
        self._watch = watch
        self._link: NodeLink | None = None
        self._keys = NodeKeys(settings.api.api_key)

    async def api_wiring(self, run_dir: Path) -> Wiring:
        """This node has no API processes, or none until node 0 has sent the sockets' key."""
        return Wiring([], [], self._settings.parallel.data_parallel_size)

    async def meet(self) -> None:
        parallel, seconds = self._settings.parallel, self._settings.supervisor.join_timeout
        host, port = parallel.master_addr, parallel.master_port + NODE_PORT_OFFSET
        logger.info("Joining node 0 at %s:%d", host, port)
        try:
            reader, writer = await asyncio.wait_for(_connect(host, port), seconds)
        except TimeoutError:
            raise StartupError(f"Node 0 did not answer at {host}:{port} within {seconds:g} s.") from None
        challenge = await _first_note(reader)
        if not isinstance(challenge, messages.Challenge):
            writer.close()
            raise StartupError(f"What answers at {host}:{port} is not node 0 of this version of moeserve.")
        proof = self._keys.proof(challenge.nonce)
        self._link = NodeLink("node 0", writer, self._watch, self._settings.supervisor.watchdog_timeout)
        self._link.tell(messages.Join(parallel.node_rank, shared_flags(self._settings), proof))
        self._keeping = asyncio.create_task(self._link.keep(reader, leads=False))

    async def rank_wiring(self, folder: Path) -> Wiring:
        assert self._link
        self._link.tell(messages.Ready(await asyncio.to_thread(fingerprint, self._settings, folder)))
        roster = await asyncio.shield(self._link.roster)
        network = Network(self._link.own_address, self._keys.curve_secret(roster.nonce))
        return _wiring_of(roster, self._settings, network)

    async def drain(self, own_apis: Awaitable[None]) -> None:
        """Our ranks must keep working until node 0 says that no request is open."""
        if self._link:
            self._link.tell(messages.Stop())
        await own_apis
        if self._link:
            self._link.tell(messages.Drained())
            await self._link.stopped.wait()

    async def close(self, last: messages.Note) -> None:
        if self._link:
            await self._link.close(last)


def shared_flags(settings: Settings) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for section in (settings.model, settings.runner, settings.cache, settings.scheduler, settings.parallel):
        flags |= msgspec.json.decode(msgspec.json.encode(section))
    return {name: value for name, value in flags.items() if name not in LOCAL_FLAGS}


def _wiring_of(roster: messages.Roster, settings: Settings, network: Network) -> Wiring:
    return network_wiring(settings, [settings.parallel.master_addr, *roster.hosts], roster.api_count, network)


async def _first_note(reader: asyncio.StreamReader) -> messages.Note | None:
    with contextlib.suppress(TimeoutError):
        return await asyncio.wait_for(anext(messages.read_notes(reader), None), GREETING_SECONDS)
    return None


async def _connect(host: str, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    while True:
        with contextlib.suppress(OSError):  # node 0 may not be up yet, nor its name known
            async with asyncio.timeout(CONNECT_SECONDS):
                return await asyncio.open_connection(host, port, family=socket.AF_INET)
        await asyncio.sleep(RETRY_SECONDS)
