"""Spreads streams over worker processes. One process still schedules them, so limits and arrivals stay exact.

Run as a module, this is a worker: it takes a endpoint and then jobs from a socket, and answers each job.
"""

import asyncio
import gc
import itertools
import socket
import sys
from array import array
from collections.abc import AsyncIterator
from typing import Any, Self

import msgspec
import uvloop

from moeserve_loadtest.clients.connect import connect
from moeserve_loadtest.clients.saturation import Saturation, SaturationGauge
from moeserve_loadtest.errors import BenchError
from moeserve_loadtest.results.records import Record, Request
from moeserve_loadtest.settings import Endpoint

Job = tuple[int, Request | None]  # None asks for the worker's saturation
Answer = tuple[int, Record | None, Saturation | None]


class Channel:
    """Length-prefixed MessagePack over a socket."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end))

    def put(self, message: object) -> None:
        data = msgspec.msgpack.encode(message, enc_hook=array.tobytes)
        self._writer.write(len(data).to_bytes(4) + data)

    async def messages(self, kind: Any) -> AsyncIterator[Any]:
        decoder = msgspec.msgpack.Decoder(kind, dec_hook=lambda _, data: array("d", data))
        try:
            while True:
                size = int.from_bytes(await self._reader.readexactly(4))
                yield decoder.decode(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return

    def close(self) -> None:
        self._writer.close()


class Worker:
    def __init__(self, process: asyncio.subprocess.Process, channel: Channel) -> None:
        self.pending: dict[int, asyncio.Future[Answer]] = {}
        self._process, self._channel = process, channel
        self._ids = itertools.count()
        self._listener = asyncio.create_task(self._listen())

    @classmethod
    async def start(cls, endpoint: Endpoint) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            # A session of its own keeps Ctrl-C from it; it ends when the socket closes.
            command = (sys.executable, "-P", "-m", __name__, str(theirs.fileno()))
            process = await asyncio.create_subprocess_exec(
                *command, pass_fds=[theirs.fileno()], start_new_session=True
            )
        channel = await Channel.over(ours)
        channel.put(endpoint)
        return cls(process, channel)

    async def ask(self, request: Request | None) -> Answer:
        job = next(self._ids)
        answer = self.pending[job] = asyncio.get_running_loop().create_future()
        try:
            if not self._listener.done():
                self._channel.put((job, request))
                await asyncio.wait([answer, self._listener], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self.pending[job]
        if not answer.done():
            raise BenchError(f"A worker process ended early, with status {await self._process.wait()}.")
        return answer.result()

    async def aclose(self) -> None:
        self._channel.close()
        await self._process.wait()

    async def _listen(self) -> None:
        async for answer in self._channel.messages(Answer):
            if answer[0] in self.pending:
                self.pending[answer[0]].set_result(answer)


class WorkerPool:
    def __init__(self, workers: list[Worker]) -> None:
        self._workers = workers

    @classmethod
    async def start(cls, endpoint: Endpoint, processes: int) -> Self:
        return cls([await Worker.start(endpoint) for _ in range(processes)])

    async def send(self, request: Request) -> Record:
        _, record, _ = await min(self._workers, key=lambda worker: len(worker.pending)).ask(request)
        assert record is not None
        return record

    async def saturations(self) -> list[Saturation]:
        answers = [await worker.ask(None) for worker in self._workers]
        return [saturation for _, _, saturation in answers if saturation]

    async def aclose(self) -> None:
        await asyncio.gather(*(worker.aclose() for worker in self._workers))


async def _work(end: socket.socket) -> None:
    channel = await Channel.over(end)
    endpoint = await anext(channel.messages(Endpoint), None)
    if endpoint is None:
        return
    client, gauge = connect(endpoint), SaturationGauge()
    gc.freeze()

    async def answer(job: int, request: Request | None) -> None:
        channel.put((job, await client.send(request), None) if request else (job, None, gauge.read()))

    try:
        async with asyncio.TaskGroup() as group:
            async for job, request in channel.messages(Job):
                group.create_task(answer(job, request))
            raise EOFError  # cancels the streams that are still open
    except* EOFError:
        await client.aclose()


if __name__ == "__main__":
    uvloop.run(_work(socket.socket(fileno=int(sys.argv[1]))))
