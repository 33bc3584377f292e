"""What supervisors tell their children and each other, and hear back. Each note is a line of JSON."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from msgspec import Struct

from moeserve.config import Settings
from moeserve.ipc.wiring import Wiring

BEAT_SECONDS = 0.25


class Launch(Struct):
    """All that a child needs. It comes down a socket, so keys never show in a process list."""

    name: str
    target: str  # "module:function"
    index: int  # of the API process, or the rank over all nodes
    settings: Settings
    folder: str
    tokenizer_folder: str
    run_dir: str
    wiring: Wiring


class Beat(Struct, tag=True):
    pass


class Progress(Struct, tag=True):
    label: str
    done: int
    total: int


class Ready(Struct, tag=True):
    """A child can serve; a node has the checkpoint."""

    fingerprint: dict[str, str] = {}  # of a node's files


class Failed(Struct, tag=True):
    reason: str


class Challenge(Struct, tag=True):
    """Node 0's first words to whoever connects."""

    nonce: bytes


class Join(Struct, tag=True):
    node: int
    flags: dict[str, Any]  # those that must be the same on every node
    proof: bytes  # that the node has the API keys


class Roster(Struct, tag=True):
    hosts: list[str]  # of nodes 1 and up, as node 0 sees them
    api_count: int
    nonce: bytes  # this run's socket key is derived from it and the API keys


class Stop(Struct, tag=True):
    """To node 0: drain. To a rank or another node: the API has drained."""


class Drain(Struct, tag=True):
    """To another node that serves the API."""


class Drained(Struct, tag=True):
    """From it."""


Note = Beat | Progress | Ready | Failed | Challenge | Join | Roster | Stop | Drain | Drained


def sentence_case(name: str) -> str:
    return name[0].upper() + name[1:]


def encode(note: Note | Launch) -> bytes:
    return msgspec.json.encode(note) + b"\n"


async def read_notes(reader: asyncio.StreamReader) -> AsyncIterator[Note]:
    """Ends when the other side closes, breaks off, or says something that is not a note."""
    decoder: msgspec.json.Decoder[Note] = msgspec.json.Decoder(Note)
    try:
        async for line in reader:
            yield decoder.decode(line)
    except (OSError, ValueError, RecursionError):
        return
