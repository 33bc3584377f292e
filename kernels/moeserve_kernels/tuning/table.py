"""Tuning tables: versioned JSON that overrides the cost model on one kind of card."""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from moeserve_kernels.buckets import BUCKETS

logger = logging.getLogger(__name__)

VERSION = 1
SHIPPED = Path(__file__).with_name("tables")

T = TypeVar("T")
TileFields = dict[str, int | bool]
# By token count. Null records that nothing beat the cost model there.
Buckets = dict[Annotated[int, msgspec.Meta(ge=1)], TileFields | None]


class Table(msgspec.Struct, kw_only=True):
    version: int = VERSION
    device: str
    triton: str
    tiles: dict[str, Buckets]  # by product


def fields_of(tile: Any) -> TileFields:
    return asdict(tile)


def names_tile(stored: TileFields, tile: Any) -> bool:
    """A field that a table lacks takes its default, so tiles can gain fields without spoiling old tables."""
    return {part.name: part.default for part in fields(tile)} | stored == fields_of(tile)


def user_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.path.expanduser(os.environ.get("MOESERVE_TUNING_DIR") or cache / "moeserve" / "tuning"))


def new_table(device: str) -> Table:
    return Table(device=device, triton=version("triton"), tiles={})


def file_name(table: Table) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", f"{table.device} triton {table.triton}".lower()) + ".json"


def read_table(path: Path) -> Table:
    """Raises ValueError with the reason if the file is not a table that this release reads."""
    try:
        content = json.loads(path.read_bytes())  # it takes any of the encodings that editors save
        if not isinstance(content, dict) or content.get("version") != VERSION:
            raise ValueError(f"it is not a table of version {VERSION}")
        if isinstance(tiles := content.get("tiles"), dict):
            _check_buckets(tiles)
        return msgspec.convert(content, Table, str_keys=True)
    except (OSError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(str(error)) from error


def _check_buckets(tiles: dict[str, Any]) -> None:
    """One at a time, since msgspec's errors leave out the keys of a dict."""
    for key, buckets in tiles.items():
        if not isinstance(buckets, dict):
            raise ValueError(f"{key!r} must map buckets to tiles")
        for tokens, tile in buckets.items():
            try:
                msgspec.convert({tokens: tile}, Buckets, str_keys=True)
            except msgspec.ValidationError as error:
                reason = str(error).partition(" - at ")[0]
                raise ValueError(f"in bucket {tokens!r} of {key!r}: {reason}") from None


def read_folder(folder: Path) -> Iterator[tuple[Path, Table]]:
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix == ".json")
    except FileNotFoundError:
        if os.environ.get("MOESERVE_TUNING_DIR"):  # a typo, or nothing was tuned yet
            logger.info("There is no tuning folder %s", folder)
        return
    except OSError as error:
        logger.warning("Ignoring the tuning folder %s: %s", folder, error.strerror)
        return
    for path in paths:
        try:
            yield path, read_table(path)
        except ValueError as error:
            logger.warning("Ignoring the tuning table %s: %s", path, error)


def write_table(path: Path, table: Table) -> None:
    """One line for each bucket, in order. An interruption leaves the old file or the new one."""
    tiles = {key: dict(sorted(buckets.items())) for key, buckets in table.tiles.items()}
    encoded = msgspec.json.encode(msgspec.structs.replace(table, tiles=tiles))
    text = msgspec.json.format(encoded, indent=1).decode()
    compact = re.sub(r'(?<=\d": )\{[^{}]*\}', lambda tile: json.dumps(json.loads(tile[0])), text)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(compact + "\n")
    partial.replace(path)


@dataclass(frozen=True)
class Tuning:
    """The tables for one card, read when first needed."""

    device: str | None = None
    _said: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    @cached_property
    def tables(self) -> list[tuple[Path, Table]]:
        """This Triton's go before other versions', and the user's before the shipped ones."""
        if not self.device:
            return []
        own = list(read_folder(user_folder()))
        if own and self.device not in (cards := {table.device for _, table in own}):
            logger.warning("The tables in %s are for %s, not %r", user_folder(), sorted(cards), self.device)
        ours = [(path, table) for path, table in (*own, *read_folder(SHIPPED)) if table.device == self.device]
        for path, table in ours:
            if odd := sorted(set().union(*table.tiles.values()) - set(BUCKETS)):
                logger.warning(
                    "Ignoring the buckets %s in %s: only powers of two up to %d exist", odd, path, BUCKETS[-1]
                )
        return sorted(ours, key=lambda found: found[1].triton != version("triton"))

    def tile(self, key: str, tokens: int, candidates: Sequence[T]) -> T | None:
        """The candidate that some table names for this bucket, or else for a neighbour.

        Further buckets are no guide: a stopped run's tile for one token must not serve thousands.
        """
        for near, (path, table) in product((tokens, 2 * tokens, tokens // 2), self.tables):
            if near not in BUCKETS or near not in (buckets := table.tiles.get(key, {})):
                continue
            if (stored := buckets[near]) is None:
                return None
            if named := [tile for tile in candidates if names_tile(stored, tile)]:
                self._say_once(logging.INFO, f"Using tuned tiles from {path}")
                return named[0]
            # A neighbour's tile may be sound, and only not suit this bucket.
            if near == tokens:
                self._say_once(
                    logging.WARNING,
                    f"Ignoring bucket {tokens} of {key!r} in {path}: there is no tile {stored}",
                )
        return None

    def report_if_untuned(self, key: str) -> None:
        """A table of the user's that was tuned for another model or layout would else seem to apply."""
        own = [table for path, table in self.tables if path.parent != SHIPPED]
        if own and not any(key in table.tiles for table in own):
            self._say_once(
                logging.INFO,
                f"No table in {user_folder()} has {key!r}: `moeserve tune` with this server's flags adds it",
            )

    def _say_once(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.log(level, "%s", message)
