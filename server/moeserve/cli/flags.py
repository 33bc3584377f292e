"""The flags of `moeserve serve`, derived from the fields of the settings. Parsing starts nothing."""

import argparse
import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import msgspec
from msgspec import inspect

from moeserve.cli.compat import ALIASES, FOREIGN_FLAGS, translate
from moeserve.cli.config_file import read_config_file
from moeserve.cli.values import kind_of, read_json, read_truth, read_value
from moeserve.config import Settings
from moeserve.errors import StartupError
from moeserve.ipc.wiring import FIRST_INBOX_OFFSET

METAVARS = {
    inspect.IntType: "N",
    inspect.FloatType: "X",
    inspect.DictType: "JSON",
    inspect.StructType: "JSON",
}


class CommandLine(NamedTuple):
    settings: Settings
    remarks: list[str]  # on flags that change nothing, or were taken in another sense


class Flag(NamedTuple):
    section: str
    field: msgspec.structs.FieldInfo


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
    parser = _Parser()
    given = parser.read(argv, other_flags)
    if path := given.pop("config", None):
        given = parser.read_entries(read_config_file(path), path) | given
    if key := environ.get("VLLM_API_KEY"):
        given.setdefault("api-key", [key])
    given, remarks = translate(given)
    settings = _build_settings(given, parser.flags)
    _check_combinations(settings)
    return CommandLine(settings, remarks)


class _Parser(argparse.ArgumentParser):
    """Collects each flag's text under its main name."""

    def __init__(self) -> None:
        super().__init__(
            prog="moeserve serve",
            usage="%(prog)s [MODEL] [flags]",
            description="Switches have a --no- form. Underscores equal dashes. 1k is 1000, and 1K is 1024.",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self.flags: dict[str, Flag] = {}
        self._names: dict[str, str] = {}  # every spelling, without dashes in front, to the main name
        self.add_argument("MODEL", nargs="?", help="a checkpoint folder or a Hugging Face name")
        self.add_argument("--config", metavar="FILE", help="a YAML file of flags and values")
        for section in msgspec.structs.fields(Settings):
            group = self.add_argument_group(section.name)
            for field in msgspec.structs.fields(section.type):
                self._add_field(group, Flag(section.name, field))
        for name, foreign in FOREIGN_FLAGS.items():
            if foreign.values == "none":
                self._add_switch(self, name, (), argparse.SUPPRESS)
            else:
                self._add(
                    self, name, help=argparse.SUPPRESS, nargs="+" if foreign.values == "several" else None
                )

    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message[0].upper()}{message[1:]}.")

    def read(self, argv: Sequence[str], other_flags: Iterable[str]) -> dict[str, Any]:
        namespace, unknown = self.parse_known_args(self._normalise(argv))
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            self._refuse_unknown(flags[0], "The command line", other_flags)
        given = vars(namespace)
        model = given.pop("MODEL", None)
        if unknown or (model and given.get("model", model) != model):
            raise StartupError("The command line names more than one model, or has a value without a flag.")
        return given | ({"model": model} if model else {})

    def read_entries(self, entries: dict[str, Any], path: str) -> dict[str, Any]:
        given = {}
        for spelling, value in entries.items():
            if spelling not in self._names:
                self._refuse_unknown(f"--{spelling}", path)
            name = self._names[spelling]
            if name.startswith("no-"):
                name, value = name.removeprefix("no-"), not _as_truth(spelling, value)
            given[name] = value
        return given

    def _normalise(self, argv: Sequence[str]) -> list[str]:
        """Rewrite underscores, `--switch=false`, and vLLM's `--json-flag.key value`."""
        result: list[str] = []
        nested: dict[str, dict[str, Any]] = {}
        words = iter(argv)
        for word in words:
            if short := re.fullmatch(r"-(\w+)(\..+)", word, re.DOTALL):
                word = f"--{self._names[short[1]]}{short[2]}" if short[1] in self._names else word
            if not word.startswith("--"):
                result.append(word)
                continue
            head, equals, value = word[2:].partition("=")
            name, *keys = head.split(".")
            name = name.replace("_", "-")
            if keys:
                _set_nested(name, nested.setdefault(name, {}), keys, value if equals else next(words, ""))
            elif equals and f"no-{name}" in self._names:
                result.append(f"--{name}" if _as_truth(name, value) else f"--no-{name}")
            else:
                result.append(f"--{name}{equals}{value}")
        if twice := [
            name for name in nested if any(word.partition("=")[0] == f"--{name}" for word in result)
        ]:
            raise StartupError(f"--{twice[0]} is given both whole and by key: use one form.")
        return result + [f"--{name}={msgspec.json.encode(value).decode()}" for name, value in nested.items()]

    def _refuse_unknown(self, flag: str, place: str, other_flags: Iterable[str] = ()) -> NoReturn:
        known = [*self.flags, *(name.replace("_", "-") for name in other_flags)]
        close = difflib.get_close_matches(flag.lstrip("-"), known, n=1, cutoff=0.75)
        advice = f"did you mean --{close[0]}?" if close else "see --help."
        raise StartupError(f"{place} has the unknown flag {flag}: {advice}")

    def _add_field(self, group: Any, flag: Flag) -> None:
        name, kind = flag.field.name.replace("_", "-"), kind_of(flag.field.type)
        self.flags[name] = flag
        meta, default = flag.field.type.__metadata__[0], flag.field.default
        text = meta.description.replace("%", "%%")
        if default and default is not msgspec.NODEFAULT:
            text += f" (default: {' '.join(default) if isinstance(default, tuple) else default})"
        if isinstance(kind, inspect.BoolType):
            self._add_switch(group, name, meta.extra["aliases"], text)
            return
        choices = "|".join(map(str, kind.values)) if isinstance(kind, inspect.LiteralType) else "TEXT"
        many = {"nargs": "+", "action": "extend"} if isinstance(kind, inspect.VarTupleType) else {}
        self._add(
            group, name, meta.extra["aliases"], help=text, metavar=METAVARS.get(type(kind), choices), **many
        )

    def _add_switch(self, group: Any, name: str, aliases: Sequence[str], text: str) -> None:
        self._add(group, name, aliases, action="store_true", help=text)
        self._add(group, f"no-{name}", action="store_false", dest=name, help=argparse.SUPPRESS)

    def _add(self, group: Any, name: str, aliases: Sequence[str] = (), **options: Any) -> None:
        spellings = [f"--{name}", *aliases, *ALIASES.get(name, ())]
        self._names |= {spelling.lstrip("-"): name for spelling in spellings}
        group.add_argument(*spellings, **{"dest": name} | options)


def _set_nested(name: str, mapping: dict[str, Any], keys: list[str], text: str) -> None:
    for key in keys[:-1]:
        mapping = mapping.setdefault(key, {})
        if not isinstance(mapping, dict):
            raise StartupError(f"--{name} gives {key} both a value and keys.")
    try:
        mapping[keys[-1]] = read_json(text)
    except ValueError:
        mapping[keys[-1]] = text


def _as_truth(name: str, value: Any) -> bool:
    try:
        return read_truth(value)
    except ValueError as error:
        raise StartupError(f"--{name}: {error}.") from None


def _build_settings(given: dict[str, Any], flags: dict[str, Flag]) -> Settings:
    sections: dict[str, dict[str, Any]] = {}
    for name, value in given.items():
        section, field = flags[name]
        try:
            sections.setdefault(section, {})[field.name] = read_value(value, field.type)
        except ValueError as error:
            raise StartupError(f"--{name}: {error}.") from None
    types = {section.name: section.type for section in msgspec.structs.fields(Settings)}
    try:
        return Settings(**{name: types[name](**values) for name, values in sections.items()})
    except ValueError as error:
        raise StartupError(f"{str(error).rstrip('.')}.") from None


def _check_combinations(settings: Settings) -> None:
    parallel = settings.parallel
    if parallel.node_rank >= parallel.nnodes:
        raise StartupError(f"--node-rank {parallel.node_rank} must be below --nnodes {parallel.nnodes}.")
    if parallel.world_size % parallel.nnodes:
        raise StartupError(
            f"{parallel.world_size} ranks (--data-parallel-size times --tensor-parallel-size) "
            f"cannot be spread evenly over --nnodes {parallel.nnodes}."
        )
    ports = FIRST_INBOX_OFFSET + settings.api.api_server_count + parallel.world_size
    if parallel.nnodes > 1 and parallel.master_port + ports > 2**16:
        raise StartupError(f"--master-port must leave room for {ports} ports in a row.")
    if not all(settings.api.api_key):
        raise StartupError("--api-key is empty: give a key, or leave the flag out.")
