"""One child, as the supervisor sees it."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Self

import psutil

from moeserve.ipc import messages
from moeserve.supervisor.watch import Deadline, Watch

LAST_WORDS_SECONDS = 1


class Process:
    def __init__(
        self, launch: messages.Launch, watch: Watch, on_progress: Callable[[str, int, int], None]
    ) -> None:
        self.name = launch.name
        self.ready = asyncio.Event()
        self._launch = launch
        self._watch = watch
        self._on_progress = on_progress
        self._reported_failure = False
        self._may_exit = False

    async def start(self) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, Ctrl-C does not reach it, and its helpers can be killed with it.
            # -P keeps the user's working directory from shadowing our imports.
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "moeserve.ipc.child", self.name),
                stdin=theirs.fileno(),
                start_new_session=True,
            )
        reader, self._writer = await asyncio.open_connection(sock=ours)
        self._writer.write(messages.encode(self._launch))
        seconds = self._launch.settings.supervisor.startup_timeout
        complaint = f"did not start within {seconds:g} s (--startup-timeout)"
        self._deadline = Deadline(self.name, seconds, complaint, self._is_stopped)
        self._watch.deadlines.append(self._deadline)
        self.exited = asyncio.create_task(self._follow(reader))
        return self

    def allow_exit(self) -> None:
        self._may_exit = True

    def drain(self) -> None:
        self.allow_exit()
        with contextlib.suppress(ProcessLookupError):
            self._process.terminate()

    def dismiss(self) -> None:
        self.allow_exit()
        if self.ready.is_set():
            self._writer.write(messages.encode(messages.Stop()))
        else:
            self.kill()

    def kill(self) -> None:
        self.allow_exit()
        if not self.exited.done():
            self._kill_group()

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    async def _follow(self, reader: asyncio.StreamReader) -> None:
        listening = asyncio.create_task(self._listen(reader))
        code = await self._process.wait()
        self._kill_group()
        await asyncio.wait([listening], timeout=LAST_WORDS_SECONDS)
        self._writer.close()
        self._watch.deadlines.remove(self._deadline)
        # A service manager may signal all of us at once, before the child has its handler.
        asked = (self._may_exit or self._watch.stopping.is_set()) and code in (0, -signal.SIGTERM)
        if not asked and not self._reported_failure:
            self._watch.fail(
                f"{messages.sentence_case(self.name)} {_describe_exit(code)}.", is_root_cause=True
            )

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        seconds = self._launch.settings.supervisor.watchdog_timeout
        async for note in messages.read_notes(reader):
            if isinstance(note, messages.Progress):
                self._on_progress(note.label, note.done, note.total)
            elif isinstance(note, messages.Ready):
                self.ready.set()
            elif isinstance(note, messages.Failed):
                self._reported_failure = True
                self._watch.fail(note.reason)
            # From Ready on, not from the first beat after it: a child may freeze between the two.
            if self.ready.is_set() and isinstance(note, messages.Ready | messages.Beat):
                self._deadline.renew(seconds, f"made no progress for {seconds:g} s (--watchdog-timeout)")

    def _is_stopped(self) -> bool:
        try:
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return False


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, perhaps for want of memory"
    return f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
