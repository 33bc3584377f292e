"""The `moeserve` command. A subcommand is imported only when it runs, so that light ones start at once."""

import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NamedTuple

from moeserve.errors import StartupError

INTERRUPTED = 130
PIPE_CLOSED = 141


class Command(NamedTuple):
    target: str  # takes the remaining arguments and returns an exit code
    summary: str
    prefix: tuple[str, ...] = ()  # goes before those arguments


LOAD_TESTER = "moeserve_loadtest.cli.main:main"
COMMANDS = {
    "serve": Command("moeserve.cli.serve:main", "serve a model over HTTP and gRPC"),
    "chat": Command("moeserve.cli.chat:main", "talk to a running server"),
    "inspect": Command("moeserve.cli.inspection:main", "describe a checkpoint and the memory that it needs"),
    "verify": Command("moeserve.cli.verify:main", "check the kernels on a checkpoint's own weights"),
    "place-experts": Command("moeserve.cli.place_experts:main", "turn a recorded load into a placement"),
    "bench serve": Command(LOAD_TESTER, "put a load on a server and measure it", ("serve",)),
    "bench sweep": Command(LOAD_TESTER, "do so at a series of loads", ("sweep",)),
    "bench report": Command(LOAD_TESTER, "make a page from saved results", ("report",)),
    "bench compare": Command(LOAD_TESTER, "set saved results side by side", ("compare",)),
    "bench kernels": Command("moeserve_kernels.bench.command:main", "time each kernel on this GPU"),
    "bench links": Command("moeserve.cli.bench_links:main", "check and time the exchanges between GPUs"),
    "tune": Command("moeserve.cli.tune:main", "tune the experts' tiles for this GPU"),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] in (["--version"], ["-v"]):
        print(f"moeserve {version('moeserve')}")
        return 0
    for name, command in COMMANDS.items():
        if words[: len(name.split())] == name.split():
            return _run(command, words[len(name.split()) :])
    if not words or words[-1] in ("-h", "--help", "help"):
        print(_usage())
        return 0
    print(f"moeserve: there is no command `{' '.join(words[:2])}`.\n\n{_usage()}", file=sys.stderr)
    return 2


def _run(command: Command, arguments: list[str]) -> int:
    try:
        code = pkgutil.resolve_name(command.target)([*command.prefix, *arguments]) or 0
        sys.stdout.flush()
        return code
    except StartupError as error:
        print(f"moeserve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return PIPE_CLOSED


def _usage() -> str:
    width = max(map(len, COMMANDS))
    lines = [f"  {name:{width}}  {command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: moeserve COMMAND [--help]", "", *lines])
