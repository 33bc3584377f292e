"""`moeserve serve` as a real process on free ports."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
SOURCES = [str(ROOT / folder) for folder in ("", "server", "kernels", "loadtest")]
PYTHONPATH = os.pathsep.join([*SOURCES, *filter(None, [os.environ.get("PYTHONPATH")])])
PATIENCE_SECONDS = 300


def wait_until(condition, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    url = grpc_address = None  # known once it is ready

    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    def wait_for_log(self, pattern):
        def find():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, f"the server ended:\n{self.log}"
            return match

        return wait_until(find, PATIENCE_SECONDS)

    def wait_until_ready(self):
        self.url, self.grpc_address = self.wait_for_log(
            r"(?s)HTTP  (\S+:\d+).*gRPC  (\S+:\d+).*curl"
        ).groups()

    def wait_for_exit(self, seconds=60):
        return self.process.wait(seconds)

    def children(self):
        """By name, such as "rank 0" or "API process 0"."""
        found = {}
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error, IndexError):
                found[child.cmdline()[-1]] = child
        return found


@contextmanager
def running_server(*flags, fake=False, wait=True, env=None, wrapper=(), module=None):
    """`fake` puts a FakeRunner in each rank, and may be a dict of its arguments. `module` is another CLI."""
    command = ["tests.support.fake_rank"] if fake else [module] if module else ["moeserve", "serve"]
    with tempfile.TemporaryDirectory() as scratch:
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | {
            "PYTHONPATH": PYTHONPATH,
            "FAKE_RUNNER": json.dumps(fake if isinstance(fake, dict) else {}),
            "TMPDIR": scratch,
        }
        flags = ["--port=0", "--grpc-port=0", *(["--load-format=dummy"] if fake else []), *map(str, flags)]
        log_file = Path(scratch, "log")
        with log_file.open("wb") as log:
            process = subprocess.Popen(
                [*wrapper, sys.executable, "-m", *command, *flags],
                stdout=log,
                stderr=log,
                env=environment | (env or {}),
            )
        server = Server(process, log_file)
        try:
            if wait:
                server.wait_until_ready()
            yield server
        finally:
            process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
            process.wait()
            print(server.log)  # pytest shows it if the test failed
