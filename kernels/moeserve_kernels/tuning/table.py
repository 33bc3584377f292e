"""Tuning tables: versioned JSON that overrides the cost model on one kind of card."""

import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import msgspec

from moeserve_files import read_json, write_atomic
from moeserve_kernels.tuning.schema import TileFields

VERSION = 1

# By token count. Null records that nothing beat the cost model there.
Buckets = dict[Annotated[int, msgspec.Meta(ge=1)], TileFields | None]


class Table(msgspec.Struct, kw_only=True):
    version: int = VERSION
    device: str
    triton: str
    tiles: dict[str, Buckets]  # by `table_key`


def new_table(device: str) -> Table:
    return Table(device=device, triton=version("triton"), tiles={})


def file_name(table: Table) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", f"{table.device} triton {table.triton}".lower()) + ".json"


def read_table(path: Path) -> Table:
    """Raises ValueError with the reason if the file is not a table that this release reads."""
    try:
        content = read_json(path)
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
            if not tokens.isdecimal():
                raise ValueError(f"the bucket {tokens!r} of {key!r} must be plain digits, such as '1024'")
            try:
                msgspec.convert({tokens: tile}, Buckets, str_keys=True)
            except msgspec.ValidationError as error:
                reason = str(error).partition(" - at ")[0]
                raise ValueError(f"in bucket {tokens!r} of {key!r}: {reason}") from None


def write_table(path: Path, table: Table) -> None:
    """One line for each bucket, in order. An interruption leaves the old file or the new one."""
    tiles = {key: dict(sorted(buckets.items())) for key, buckets in table.tiles.items()}
    encoded = msgspec.json.encode(msgspec.structs.replace(table, tiles=tiles))
    text = msgspec.json.format(encoded, indent=1).decode()
    compact = re.sub(r'(?<=\d": )\{[^{}]*\}', lambda tile: json.dumps(json.loads(tile[0])), text)
    write_atomic(path, f"{compact}\n".encode())
