"""An API process: it listens at once, serves HTTP and gRPC on one event loop, and drains on SIGTERM."""

import asyncio
import contextlib
import ctypes
import gc
import resource
import signal
import sys

from moeserve.api.grpc.server import start_grpc
from moeserve.api.http.server import start_http
from moeserve.frontend.engine_client import EngineClient, EngineError
from moeserve.frontend.service import Frontend
from moeserve.ipc.child import Child

_LAST_WRITE_SECONDS = 2  # for the errors that end a drain to reach their callers
_OPEN_FILES = 2**16
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


async def serve(child: Child) -> None:
    settings = child.settings
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    _allow_many_connections()
    _give_large_buffers_back()
    engine = EngineClient(
        child.wiring,
        child.index,
        lambda report: frontend.on_report(report),
        settings.supervisor.watchdog_timeout,
    )
    frontend = Frontend(settings, engine, child.run_dir, child.index)
    with contextlib.closing(engine), contextlib.closing(frontend):
        http = await start_http(frontend, _LAST_WRITE_SECONDS)
        grpc = await start_grpc(frontend)
        try:
            await _load_and_wait(frontend, child, stopping)
            await frontend.drain(settings.api.shutdown_timeout)
        finally:
            await asyncio.gather(http.stop(), grpc.stop(_LAST_WRITE_SECONDS))


async def _load_and_wait(frontend: Frontend, child: Child, stopping: asyncio.Event) -> None:
    loading = asyncio.create_task(frontend.load(child.folder, child.tokenizer_folder))
    stopped = asyncio.create_task(stopping.wait())
    await asyncio.wait([loading, stopped], return_when=asyncio.FIRST_COMPLETED)
    if not loading.cancel():
        with contextlib.suppress(EngineError):  # the supervisor tells the cause, and then stops this process
            loading.result()
            _keep_pauses_short()
            child.ready()
    await stopped


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _give_large_buffers_back() -> None:
    """Once a large request has been freed, glibc would keep the next ones' memory in its heap for good."""
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**22)


def _keep_pauses_short() -> None:
    gc.collect()
    gc.freeze()  # what start-up made is never garbage
    gc.set_threshold(20_000)
    sys.setswitchinterval(0.001)  # a thread that renders a long chat hands the GIL back sooner
