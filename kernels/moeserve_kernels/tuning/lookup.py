"""Finds a card's tuning tables, picks a tile from them, and logs what it passes over."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from moeserve_kernels.core.buckets import BUCKETS
from moeserve_kernels.tuning.schema import TileFields, fields_of, names_tile
from moeserve_kernels.tuning.table import Table, read_table

logger = logging.getLogger(__name__)

SHIPPED = Path(__file__).with_name("tables")

T = TypeVar("T")


def user_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.path.expanduser(os.environ.get("MOESERVE_TUNING_DIR") or cache / "moeserve" / "tuning"))


def read_folder(folder: Path) -> Iterator[tuple[Path, Table]]:
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".json")
    except FileNotFoundError:
        paths = []
    except OSError as error:
        logger.warning("Ignoring the tuning folder %s: %s", folder, error.strerror)
        return
    if not paths and os.environ.get("MOESERVE_TUNING_DIR"):  # a typo, or nothing was tuned yet
        logger.info("There is no tuning table %s", folder / "*.json")
    for path in paths:
        try:
            yield path, read_table(path)
        except ValueError as error:
            logger.warning("Ignoring the tuning table %s: %s", path, error)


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
        # One folder may serve several kinds of card.
        level = logging.INFO if any(table.device == self.device for _, table in own) else logging.WARNING
        for path, table in own:
            if table.device != self.device:
                logger.log(level, "Ignoring %s: it is for %r, not %r", path, table.device, self.device)
        ours = [(path, table) for path, table in (*own, *read_folder(SHIPPED)) if table.device == self.device]
        for path, table in ours:
            if odd := sorted(set().union(*table.tiles.values()) - set(BUCKETS)):
                logger.warning(
                    "Ignoring the buckets %s in %s: only powers of two up to %d exist", odd, path, BUCKETS[-1]
                )
        return sorted(ours, key=lambda found: not _is_current(found[1]))

    def tile(self, key: str, tokens: int, candidates: Sequence[T]) -> T | None:
        """The candidate that some table names for this bucket, or else for a neighbour.

        Further buckets are no guide: a stopped run's tile for one token must not serve thousands.
        """
        nearest_first = tokens, 2 * tokens, tokens // 2
        for near, (place, (path, table)) in product(nearest_first, enumerate(self.tables)):
            if near not in BUCKETS or near not in (buckets := table.tiles.get(key, {})):
                continue
            if (stored := buckets[near]) is None:
                self._report_use(key, near, place)
                return None
            if named := [tile for tile in candidates if names_tile(stored, tile)]:
                self._report_use(key, near, place)
                return named[0]
            # A neighbour's tile may be sound, and only not suit this bucket.
            if near == tokens:
                self._say_once(
                    logging.WARNING,
                    f"Ignoring bucket {tokens} of {key!r} in {path}: there is no tile {json.dumps(stored)}. "
                    f"The nearest is {json.dumps(_nearest(stored, candidates))}",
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

    def _report_use(self, key: str, tokens: int, place: int) -> None:
        (winner, chosen), *behind = self.tables[place:]
        self._say_once(logging.INFO, f"Using the tuning table {winner}")
        for path, table in behind:
            if path.parent != SHIPPED and tokens in table.tiles.get(key, {}):
                by_triton = _is_current(chosen) and not _is_current(table)
                why = "is for this Triton" if by_triton else "sorts first"
                self._say_once(logging.INFO, f"{path} is overruled by {winner}, which {why}")

    def _say_once(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.log(level, "%s", message)


def _is_current(table: Table) -> bool:
    return table.triton == version("triton")


def _nearest(stored: TileFields, candidates: Sequence[Any]) -> TileFields:
    return min(map(fields_of, candidates), key=lambda tile: len(tile.items() ^ stored.items()), default={})
