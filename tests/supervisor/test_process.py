import asyncio
from types import SimpleNamespace

from moeserve.config import Settings
from moeserve.ipc import messages
from moeserve.supervisor.process import Process
from moeserve.supervisor.watch import Deadline, Watch


async def test_the_watchdog_covers_a_child_that_freezes_right_after_it_is_ready():
    settings = Settings()
    process = Process(SimpleNamespace(name="API process 0", settings=settings), Watch(), print)
    process._deadline = Deadline(process.name, settings.supervisor.startup_timeout, "did not start")
    said = asyncio.StreamReader()
    said.feed_data(messages.encode(messages.Beat()) + messages.encode(messages.Ready()))
    said.feed_eof()
    await process._listen(said)
    assert process._deadline.seconds == settings.supervisor.watchdog_timeout
