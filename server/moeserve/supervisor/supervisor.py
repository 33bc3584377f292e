"""The life of one node: fetch the checkpoint, start the processes, serve, then drain or fail."""

import asyncio
import contextlib
import logging
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

import msgspec
import zmq

from moeserve.checkpoint import hub
from moeserve.checkpoint.shards import has_weights
from moeserve.checkpoint.vocabulary import with_tokenizer_json
from moeserve.config import Settings
from moeserve.config.model import ModelSettings
from moeserve.errors import StartupError
from moeserve.ipc import messages
from moeserve.ipc.protocol import EngineFailed
from moeserve.ipc.wiring import Wiring, open_outbox, ranks_of_node
from moeserve.supervisor.display import ProgressDisplay, announce
from moeserve.supervisor.nodes import FirstNode, OtherNode
from moeserve.supervisor.ports import reserve_ports
from moeserve.supervisor.process import Process
from moeserve.supervisor.watch import Watch

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

API_TARGET = "moeserve.api.process:serve"
RANK_TARGET = "moeserve.engine.rank:serve"
CHECK_TARGET = "moeserve.engine.startup.preflight:check"
# A process that was asked to leave is killed after this long.
GRACE_SECONDS = 5
DELIVERY_SECONDS = 0.5
# The path of a local socket holds about 100 bytes.
MAX_TEMP_FOLDER_BYTES = 70


def supervise(settings: Settings, rank_target: str = RANK_TARGET) -> int:
    """Serve until asked to stop, or until something fails. Returns the exit code."""
    with contextlib.ExitStack() as held:
        settings = reserve_ports(settings, held)
        parent = None if len(tempfile.gettempdir().encode()) <= MAX_TEMP_FOLDER_BYTES else "/tmp"
        run_dir = held.enter_context(tempfile.TemporaryDirectory(prefix="moeserve-", dir=parent))
        return asyncio.run(Supervisor(settings, Path(run_dir), rank_target).run())


class Supervisor:
    def __init__(self, settings: Settings, run_dir: Path, rank_target: str) -> None:
        self._settings = settings
        self._run_dir = run_dir
        self._rank_target = rank_target
        self._watch = Watch()
        self._leads = settings.parallel.node_rank == 0
        self._node = (FirstNode if self._leads else OtherNode)(settings, self._watch)
        self._display = ProgressDisplay(settings)
        self._apis: list[Process] = []
        self._ranks: list[Process] = []
        self._checks: list[Process] = []

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._watch.stopping.set)
        loop.add_signal_handler(signal.SIGINT, self._interrupt)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            loop.add_signal_handler(signal.SIGHUP, self._watch.stopping.set)
        life, failure = asyncio.create_task(self._live()), asyncio.create_task(self._watch.failure())
        try:
            await asyncio.wait([life, failure], return_when=asyncio.FIRST_COMPLETED)
            if self._watch.has_failed:
                life.cancel()
                await self._end_in_failure(await failure)
                return 1
            life.result()
            await self._end_cleanly()
            return 0
        finally:
            await _end(self._apis + self._ranks + self._checks, Process.kill)

    def _interrupt(self) -> None:
        if self._watch.stopping.is_set():
            self._watch.fail("Interrupted while draining.")
        self._watch.stopping.set()

    async def _live(self) -> None:
        starting = asyncio.create_task(self._start())
        starting.add_done_callback(self._check_start)
        try:
            await self._watch.stopping.wait()
        finally:
            starting.cancel()
        seconds = self._settings.api.shutdown_timeout
        logger.info("Stopping: open requests have %g s to finish", seconds)
        await self._node.drain(_end(self._apis, Process.drain, seconds + GRACE_SECONDS))

    def _check_start(self, starting: "asyncio.Task[None]") -> None:
        if starting.cancelled() or (error := starting.exception()) is None:
            return
        if not isinstance(error, StartupError):
            logger.error("Could not start", exc_info=error)
        self._watch.fail(str(error))

    async def _start(self) -> None:
        began, settings = time.monotonic(), self._settings
        self._folders = await _in_thread(lambda: _fetch_small_files(settings.model, self._run_dir))
        await self._start_apis(await self._node.api_wiring(self._run_dir))
        await self._node.meet()
        if settings.model.load_format != "dummy":
            await self._fetch_weights()
        wiring = await self._node.rank_wiring(Path(self._folders[0]))
        if settings.parallel.serves_api and not self._leads:
            await self._start_apis(wiring)
        logger.info("Loading %s", settings.model.model)
        for rank in ranks_of_node(settings, settings.parallel.node_rank):
            self._ranks.append(await self._spawn(f"rank {rank}", self._rank_target, rank, wiring))
        for process in self._ranks + self._apis:
            await process.ready.wait()
        if settings.parallel.serves_api:
            announce(settings, time.monotonic() - began)
        else:
            logger.info("Ready; node 0 serves the API")

    async def _start_apis(self, wiring: Wiring) -> None:
        self._api_wiring = wiring
        for index in range(len(wiring.api)):
            self._apis.append(await self._spawn(f"API process {index}", API_TARGET, index, wiring))

    async def _fetch_weights(self) -> None:
        """Nobody should wait for hundreds of gigabytes to hear that we cannot run them."""
        if has_weights(Path(self._folders[0])):
            return
        self._checks.append(await self._spawn("the checkpoint check", CHECK_TARGET, 0, self._api_wiring))
        self._checks[0].allow_exit()
        await asyncio.shield(self._checks[0].exited)
        if self._watch.has_failed:
            raise asyncio.CancelledError
        model, show = self._settings.model, self._display.show
        await _in_thread(lambda: hub.fetch_weights(model.model, model.revision, model.download_dir, show))

    async def _spawn(self, name: str, target: str, index: int, wiring: Wiring) -> Process:
        launch = messages.Launch(
            name, target, index, self._settings, *self._folders, str(self._run_dir), wiring
        )
        return await Process(launch, self._watch, self._display.show).start()

    async def _end_cleanly(self) -> None:
        await self._node.close(messages.Stop())
        await _end(self._ranks, Process.dismiss)
        logger.info("Stopped")

    async def _end_in_failure(self, reason: str) -> None:
        logger.error("%s", reason)
        for rank in self._ranks:
            rank.kill()
        await self._node.close(messages.Failed(reason))
        if not any(api.ready.is_set() for api in self._apis):
            return
        with zmq.Context() as context, contextlib.ExitStack() as outboxes:
            for address in self._api_wiring.api:
                outbox = outboxes.enter_context(open_outbox(context, address, self._api_wiring.network))
                outbox.send(msgspec.msgpack.encode(EngineFailed(reason)))
            await asyncio.sleep(DELIVERY_SECONDS)
            await _end(self._apis, Process.drain)


def _fetch_small_files(model: ModelSettings, run_dir: Path) -> tuple[str, str]:
    """The checkpoint's folder and the tokenizer's."""
    folder = hub.fetch_metadata(model.model, model.revision, model.download_dir)
    tokenizer = hub.fetch_metadata(model.tokenizer, None, model.download_dir) if model.tokenizer else folder
    return str(folder), str(with_tokenizer_json(tokenizer, run_dir))


async def _end(
    processes: Sequence[Process], ask: Callable[[Process], None], seconds: float = GRACE_SECONDS
) -> None:
    for process in processes:
        ask(process)
    if processes:
        await asyncio.wait([process.exited for process in processes], timeout=seconds)


async def _in_thread(work: Callable[[], Result]) -> Result:
    """Unlike `asyncio.to_thread`, this lets the process exit in the middle of a download."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
