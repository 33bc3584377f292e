"""A checkpoint's tensors under the names that the model asks for, and which of them have been used."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from moeserve.checkpoint.formats import PARTS, Module
from moeserve.checkpoint.headers import Stored, read_headers
from moeserve.checkpoint.hub import Progress
from moeserve.errors import StartupError

Aliases = Sequence[tuple[str, str]]  # regular expressions and their replacements, applied in order

# Tables that are computed from the config, and scales that only an FP8 cache may want.
ALWAYS_SKIPPED = (
    "*.rotary_emb.inv_freq",
    "*.[qkv]_scale",
    "*.kv_scale",
    "*.prob_scale",
    "*.[qkv]_zero_point",
)


def renamer(aliases: Aliases) -> Callable[[str], str]:
    compiled = [(re.compile(pattern), replacement) for pattern, replacement in aliases]

    def rename(name: str) -> str:
        for pattern, replacement in compiled:
            name = pattern.sub(replacement, name)
        return name

    return rename


class Catalog:
    def __init__(self, folder: Path, aliases: Aliases = (), listed: dict[str, Stored] | None = None) -> None:
        self.folder, self.rename = folder, renamer(aliases)
        self.tensors: dict[str, Stored] = {}
        self._parts: dict[str, dict[str, Stored]] = {}
        for stored in (listed or read_headers(folder)).values():
            name = self.rename(stored.name)
            if name in self.tensors:
                raise StartupError(f"The checkpoint has both {self.tensors[name].name} and {stored.name}.")
            self.tensors[name] = stored
            module, _, part = name.rpartition(".")
            if part in PARTS:
                self._parts.setdefault(module, {})[part] = stored

    def module(self, name: str) -> Module:
        return Module(name, self._parts.get(name, {}))


class Ledger:
    """Accounts for every tensor of a catalog during one load."""

    def __init__(self, catalog: Catalog, progress: Progress | None) -> None:
        self._unused = {stored.name: (name, stored.nbytes) for name, stored in catalog.tensors.items()}
        self._skipped = list(ALWAYS_SKIPPED)
        self._progress = progress
        self._done, self._total = 0, sum(size for _, size in self._unused.values())

    def use(self, tensors: Iterable[Stored]) -> None:
        """Call this before reading them."""
        self._report(self._done)
        self._done += sum(self._unused.pop(stored.name, ("", 0))[1] for stored in tensors)

    def skip(self, pattern: str) -> None:
        self._skipped.append(pattern)

    def settle(self) -> None:
        skipped = re.compile("|".join(map(fnmatch.translate, self._skipped)))
        if left := sorted(on_disk for on_disk, (name, _) in self._unused.items() if not skipped.match(name)):
            others = f" and {len(left) - 1} more" * (len(left) > 1)
            raise StartupError(
                "The checkpoint has tensors that its config has no use for, so answers could be wrong: "
                f"{left[0]}{others}."
            )
        self._report(self._total)

    def _report(self, done: int) -> None:
        if self._progress:
            self._progress("Loading", done, self._total)
