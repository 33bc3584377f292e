"""The start of every process that the supervisor runs, and its line back to the supervisor."""

import asyncio
import contextlib
import ctypes
import inspect
import logging
import os
import pkgutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Awaitable
from pathlib import Path

import msgspec
import uvloop

from moeserve.errors import StartupError
from moeserve.ipc import messages
from moeserve.logs import configure_logging

logger = logging.getLogger(__name__)

PR_SET_PDEATHSIG = 1
MAX_REASON_CHARACTERS = 2000


class Child:
    """What a process is given, and what it can report."""

    def __init__(self, launch: messages.Launch, link: socket.socket) -> None:
        self.settings = launch.settings
        self.index = launch.index
        self.wiring = launch.wiring
        self.folder = Path(launch.folder)
        self.tokenizer_folder = Path(launch.tokenizer_folder)
        self.run_dir = Path(launch.run_dir)
        self.dismissed = threading.Event()  # set for a rank once no API process is left
        self._link = link
        self._next_beat = 0.0

    def progress(self, label: str, done: int, total: int) -> None:
        self._tell(messages.Progress(label, done, total))

    def ready(self) -> None:
        self._tell(messages.Ready())

    def failed(self, reason: str) -> None:
        self._tell(messages.Failed(reason[:MAX_REASON_CHARACTERS]))

    def beat(self) -> None:
        """Call this as often as work advances. From the first call on, silence ends the server."""
        if (now := time.monotonic()) >= self._next_beat:
            self._next_beat = now + messages.BEAT_SECONDS
            with contextlib.suppress(BlockingIOError):  # a stopped supervisor must not stop the work
                self._link.send(messages.encode(messages.Beat()), socket.MSG_DONTWAIT)

    def _tell(self, note: messages.Note) -> None:
        self._link.sendall(messages.encode(note))


def main() -> None:
    link = _take_link()
    with link.makefile("rb") as lines:
        launch = msgspec.json.decode(lines.readline(), type=messages.Launch)
    child = Child(launch, link)
    _follow_parent(link, child.dismissed)
    configure_logging(launch.settings.logs, launch.name)
    try:
        work = pkgutil.resolve_name(launch.target)(child)
        if inspect.isawaitable(work):
            uvloop.run(_beat_during(work, child))
    except StartupError as error:
        child.failed(str(error))
    except Exception as error:
        logger.exception("Stopped by an unexpected error")
        child.failed(f"{messages.sentence_case(launch.name)} stopped with {type(error).__name__}: {error}")
    else:
        os._exit(0)  # an ordinary exit could wait for ever on a collective or a thread
    os._exit(1)


def _take_link() -> socket.socket:
    """The link arrives as standard input, where programs that we start must not inherit it."""
    link = socket.socket(fileno=os.dup(0))
    link.setblocking(True)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return link


def _follow_parent(link: socket.socket, dismissed: threading.Event) -> None:
    def wait_for_close() -> None:
        with contextlib.suppress(OSError):
            while link.recv(64):
                dismissed.set()
        os.killpg(0, signal.SIGKILL)  # each child leads a process group of its own

    threading.Thread(target=wait_for_close, name="parent-watch", daemon=True).start()
    if sys.platform == "linux":  # this also reaches a process that is stopped, or stuck in native code
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


async def _beat_during(work: Awaitable[None], child: Child) -> None:
    task = asyncio.ensure_future(work)
    while not task.done():
        child.beat()
        await asyncio.wait([task], timeout=messages.BEAT_SECONDS)
    task.result()


if __name__ == "__main__":
    main()
