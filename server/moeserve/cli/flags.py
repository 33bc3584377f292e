"""The flags of `moeserve serve`, derived from the fields of the settings. Parsing starts nothing."""

import argparse
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from moeserve.cli.compat import FOREIGN_FLAGS, SPELLINGS, translate
from moeserve.cli.config_file import read_config_file
from moeserve.cli.values import kind_of, read_value
from moeserve.cli.words import Arity, KnownFlags, Line
from moeserve.config import Settings
from moeserve.config.parallel import RebalanceSettings
from moeserve.errors import StartupError, noting
from moeserve.ipc.wiring import FIRST_INBOX_OFFSET

METAVARS = {
    inspect.IntType: "N",
    inspect.FloatType: "X",
    inspect.DictType: "JSON",
    inspect.StructType: "JSON",
}
# Left blank, as by a template whose variable is not set, these would open the server to others.
NEVER_BLANK = ("api-key", "host", "ssl-certfile", "ssl-keyfile")


class CommandLine(NamedTuple):
    settings: Settings
    remarks: list[str]  # on flags that change nothing, or were taken in another sense


class Flag(NamedTuple):
    section: str
    field: msgspec.structs.FieldInfo

    @property
    def meta(self) -> Any:
        return self.field.type.__metadata__[0]

    @property
    def arity(self) -> Arity:
        kind = kind_of(self.field.type)
        if isinstance(kind, inspect.BoolType):
            return "switch"
        return "several" if isinstance(kind, inspect.VarTupleType) else "one"


SECTIONS = {section.name: section.type for section in msgspec.structs.fields(Settings)}
FLAGS = {
    field.name.replace("_", "-"): Flag(section, field)
    for section, fields in SECTIONS.items()
    for field in msgspec.structs.fields(fields)
}


def parse_settings(
    argv: Sequence[str], environ: Mapping[str, str] | None = None, other_flags: Iterable[str] = ()
) -> Settings:
    """`argv` is what follows `moeserve serve`. Raises StartupError.

    A command that takes more flags than these names them in `other_flags`, to be offered for a typo.
    """
    return parse_command_line(argv, environ or {}, other_flags).settings


def parse_command_line(
    argv: Sequence[str], environ: Mapping[str, str], other_flags: Iterable[str] = ()
) -> CommandLine:
    """The command line wins over the --config file, and that over the environment."""
    if {"-h", "--help"} & set(argv):
        _help_parser().parse_args(["--help"])
    line = _read(argv, environ, _known_flags(other_flags))
    translate(line)
    settings = _build_settings(line)
    if line.problems:
        raise StartupError.listing(line.problems)
    if settings.parallel.eplb_config != RebalanceSettings() and not settings.parallel.enable_eplb:
        line.remarks.append("--eplb-config changes nothing without --enable-eplb.")
    return CommandLine(settings, line.remarks)


def _known_flags(other_flags: Iterable[str]) -> KnownFlags:
    arities: dict[str, Arity] = {"config": "one"}
    arities |= {name: flag.arity for name, flag in FOREIGN_FLAGS.items() if "." not in name}
    arities |= {name: flag.arity for name, flag in FLAGS.items()}
    aliases = {alias: name for name, flag in FLAGS.items() for alias in flag.meta.extra["aliases"]}
    spellings = {spelling: name for spelling, name in SPELLINGS.items() if "." not in spelling}
    return KnownFlags(
        arities, aliases | spellings, [*FLAGS, *(name.replace("_", "-") for name in other_flags)]
    )


def _read(argv: Sequence[str], environ: Mapping[str, str], known_flags: KnownFlags) -> Line:
    line = Line()
    known_flags.read_words(argv, line)
    if (path := line.given.pop("config", None)) is not None:
        stored = Line(problems=line.problems)
        with noting(line.problems):
            known_flags.read_entries(read_config_file(path), path, stored)
        line.given, line.spelled = stored.given | line.given, stored.spelled | line.spelled
    if "model" not in line.given:
        line.problems += _swallowed_models(line)
    if "api-key" not in line.given and "VLLM_API_KEY" in environ:
        line.given["api-key"], line.spelled["api-key"] = [environ["VLLM_API_KEY"]], "VLLM_API_KEY"
    for name in ("host", "port"):
        variable, ours = f"VLLM_NIXL_SIDE_CHANNEL_{name.upper()}", f"kv-transfer-{name}"
        if ours not in line.given and environ.get(variable):
            line.given[ours], line.spelled[ours] = environ[variable], variable
    for name in NEVER_BLANK:
        if name in line.given and _is_blank(line.given[name], FLAGS[name]):
            line.problems.append(f"{line.spelling(name)} is empty: give it a value, or leave it out.")
            del line.given[name]
    line.given = {name: value for name, value in line.given.items() if value is not None}
    return line


def _swallowed_models(line: Line) -> Iterable[str]:
    """A list takes a MODEL that follows it, which would serve the default model, or make its name a key."""
    for name, values in line.given.items():
        last = str(values[-1]) if isinstance(values, list) and len(values) > 1 else ""
        if ("/" in last and "://" not in last) or os.path.isdir(last):  # noqa: PTH112 (Path reads "" as ".")
            yield f"{line.spelling(name)} takes every word up to the next flag: put MODEL before it."


def _is_blank(given: Any, flag: Flag) -> bool:
    try:
        value = given and read_value(given, flag.field.type)
    except ValueError:
        return False  # reported with the other values
    return not value or not all(text.strip() for text in (value if isinstance(value, tuple) else [value]))


def _build_settings(line: Line) -> Settings:
    """What is wrong goes to the line's problems, and gives way to the default."""
    values: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    unreadable = set()
    for name, given in line.given.items():
        section, field = FLAGS[name]
        try:
            values[section][field.name] = read_value(given, field.type)
        except ValueError as error:
            line.problems.append(f"{line.spelling(name)}: {error}.")
            unreadable.add(section)
    if keys := values["api"].get("api_key"):  # a secret's file ends in a newline, which no header can hold
        values["api"]["api_key"] = tuple(key.strip() for key in keys)
    sections = {}
    for section, given in values.items():
        try:
            sections[section] = SECTIONS[section](**given)
        except ValueError as error:
            line.problems.append(f"{str(error).rstrip('.')}.")
    settings = Settings(**sections)
    if settings.chat.tool_call_parser or settings.chat.reasoning_parser:
        from moeserve.frontend.chat.chat_format import check_parser_names  # most commands never need it

        with noting(line.problems):
            check_parser_names(settings.chat)
    if settings.kv.host_bytes(1) and not settings.scheduler.enable_prefix_caching:
        line.problems.append(
            "A cache in host memory needs prefix caching: remove --no-enable-prefix-caching."
        )
    if "parallel" not in unreadable:
        line.problems += _layout_problems(settings)
    return settings


def _layout_problems(settings: Settings) -> Iterable[str]:
    parallel = settings.parallel
    if parallel.node_rank >= parallel.nnodes:
        yield f"--node-rank {parallel.node_rank} must be below --nnodes {parallel.nnodes}."
    if parallel.world_size % parallel.nnodes:
        yield (
            f"{parallel.world_size} ranks (--data-parallel-size times --tensor-parallel-size) "
            f"cannot be spread evenly over --nnodes {parallel.nnodes}."
        )
    apis = settings.api.api_server_count * (parallel.nnodes if parallel.data_parallel_hybrid_lb else 1)
    ports = FIRST_INBOX_OFFSET + apis + parallel.world_size
    if parallel.nnodes > 1 and parallel.master_port + ports > 2**16:
        yield f"--master-port must leave room for {ports} ports in a row."


def _help_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="moeserve serve",
        usage="%(prog)s [MODEL] [flags]",
        description="Switches have a --no- form. Underscores equal dashes. 1k is 1000, and 1K is 1024. "
        "The flags of vLLM and SGLang are understood too.",
    )
    parser.add_argument("MODEL", nargs="?", help="a checkpoint folder or a Hugging Face name")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags and values")
    groups = {section: parser.add_argument_group(section) for section in SECTIONS}
    for name, flag in FLAGS.items():
        text, default = flag.meta.description.replace("%", "%%"), flag.field.default
        if default and default is not msgspec.NODEFAULT and not isinstance(default, msgspec.Struct):
            text += f" (default: {' '.join(default) if isinstance(default, tuple) else default})"
        kind = kind_of(flag.field.type)
        choices = "|".join(map(str, kind.values)) if isinstance(kind, inspect.LiteralType) else "TEXT"
        options: dict[str, Any] = {"metavar": METAVARS.get(type(kind), choices)}
        options |= {"nargs": "+"} if flag.arity == "several" else {}
        options = {"action": "store_true"} if flag.arity == "switch" else options
        groups[flag.section].add_argument(f"--{name}", *flag.meta.extra["aliases"], help=text, **options)
    return parser
