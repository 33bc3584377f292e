"""Reads flags as vLLM and SGLang write them, and notes every mistake instead of stopping at the first."""

import difflib
import json
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from moeserve.cli.values import TRUTH, read_json, read_truth

Arity = Literal["switch", "one", "several"]

# As text, `False` would be true to a chat template.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass
class Line:
    """What was given, under each flag's main name. Values are still text, or lists of text."""

    given: dict[str, Any] = field(default_factory=dict)
    spelled: dict[str, str] = field(default_factory=dict)  # how the user wrote each name
    remarks: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def spelling(self, name: str) -> str:
        return self.spelled.get(name, f"--{name}")

    def read_object(self, name: str) -> dict[str, Any]:
        """The JSON object that a flag holds so far. One that is not valid is noted and dropped."""
        cause = ""
        try:
            if isinstance(found := read_json(self.given.get(name, "{}")), dict):
                return found
        except ValueError as error:
            cause = f": {error}"
        except TypeError:
            pass
        self.problems.append(f"{self.spelling(name)} must be a JSON object{cause}.")
        del self.given[name]
        return {}

    def set_key(self, path: str, value: Any) -> None:
        """Set `flag.key.key` inside that flag's JSON."""
        name, *parents, key = path.split(".")
        inner = whole = self.read_object(name)
        for parent in parents:
            inner = inner.setdefault(parent, {})
            if not isinstance(inner, dict):
                self.problems.append(f"--{name} gives {parent} both a value and keys.")
                return
        inner[key] = value
        self.given[name] = json.dumps(whole)


@dataclass(frozen=True)
class KnownFlags:
    arities: Mapping[str, Arity]  # by main name
    spellings: Mapping[str, str]  # from other spellings, such as `--tp` or `-tp`, to a main name
    suggested: Sequence[str]  # the names offered for a typo

    def read_words(self, argv: Iterable[str], line: Line) -> None:
        words, positional, keyed, flag = deque(argv), {}, [], ""
        while words:
            if not _is_flag(word := words.popleft()):
                positional[word] = flag
                continue
            head, equals, attached = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
            flag, dot, keys = head.partition(".")
            flag = flag.replace("_", "-")
            name = self._find(flag) or self._abbreviated(flag, line)
            if name is None:
                self._refuse(flag, "The command line", line)
                _take_values(words, len(words))
                continue
            name += dot + keys
            arity = "one" if "." in name else self.arities.get(name, "switch")
            most = {"switch": 0, "one": 1, "several": len(words)}[arity]
            values = [attached] if equals else _take_values(words, most)
            if arity != "switch" and not values:
                line.problems.append(f"{flag} needs a value.")
            elif "." in name:
                keyed.append((name, values[0]))
            elif arity == "several":
                self._set(name, flag, [*line.given.get(name, ()), *values], line)
            else:
                self._set(name, flag, values[0] if values else "true", line)
        for name, text in keyed:
            self._set(name, f"--{name}", text, line)
        for word, flag in positional.items():
            if problem := self._stray(word, flag, line.given.get("model")):
                line.problems += [problem] * (problem not in line.problems)
            else:
                line.given["model"] = word

    def read_entries(self, entries: Mapping[str, Any], path: str, line: Line) -> None:
        """A file's entries. Each is text, a list of texts, or None where it is blank."""
        for key, value in entries.items():
            name = self._find(f"--{key}") or self._find(f"-{key}")
            if name is None or name == "config":
                self._refuse(f"--{key}", path, line)
            elif value is None:
                line.given.setdefault(name, None)
            else:
                self._set(name, f"--{key}", value, line)

    def _stray(self, word: str, flag: str, model: str | None) -> str | None:
        """Why a word after `flag` cannot be MODEL. It is not quoted, since it may be a key."""
        place = f" after {flag}" if flag else ""
        if not word.strip():
            return f"A blank word comes{place or ' before the flags'}: look for a space after a backslash."
        if word[0] in "\N{EN DASH}\N{EM DASH}":
            return f"A flag{place} starts with a typographic dash: type it again with --."
        name = self._find(flag)
        if name and self.arities.get(name, "switch") == "switch" and word.lower() in TRUTH:
            return f"{flag} is a switch: write {flag}={word}, with no space."
        if model and model != word:
            return f"The command line names more than one model, or has a value without a flag{place}."
        return None

    def _set(self, name: str, flag: str, value: Any, line: Line) -> None:
        if "." in name:
            with suppress(ValueError, TypeError):  # bare words need no quotes
                value = read_json(PYTHON_WORDS.get(value, value))
            line.set_key(name, value)
            return
        if self.arities.get(name, "switch") == "switch":
            try:
                value = read_truth(value) == (name in self.arities)
            except ValueError as error:
                line.problems.append(f"{flag}: {error}.")
                return
            name = name if name in self.arities else name.removeprefix("no-")
        line.given[name], line.spelled[name] = value, flag

    def _find(self, flag: str) -> str | None:
        """The main name, or `no-` and that of a switch."""
        name = self.spellings.get(flag, flag.removeprefix("--"))
        if flag in self.spellings or name in self.arities:
            return name
        positive = flag.startswith("--no-") and self._find(flag.replace("--no-", "--", 1))
        return f"no-{positive}" if positive and self.arities.get(positive) == "switch" else None

    def _abbreviated(self, flag: str, line: Line) -> str | None:
        """Both servers take any start of a name that only one flag has."""
        names = (*self.arities, *self.suggested)
        every = {f"--{name}": name for name in names} | dict(self.spellings)
        found = {name for spelling, name in every.items() if spelling.startswith(flag)}
        if len(found) != 1 or not flag.startswith("--") or not found <= self.arities.keys():
            return None
        line.remarks.append(f"{flag} is taken as --{min(found)}.")
        return min(found)

    def _refuse(self, flag: str, place: str, line: Line) -> None:
        close = difflib.get_close_matches(flag.lstrip("-"), self.suggested, n=1, cutoff=0.75)
        if close and close[0].startswith("enable-") and flag.startswith(("--disable-", "--no-")):
            close = [f"no-{close[0]}"]
        advice = f"did you mean --{close[0]}?" if close else "see --help."
        line.problems.append(f"{place} has the unknown flag {flag}: {advice}")


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z][\w-]*($|[=.])", word))


def _take_values(words: deque[str], most: int) -> list[str]:
    values: list[str] = []
    while words and len(values) < most and not _is_flag(words[0]):
        values.append(words.popleft())
    return values
