"""Tokenising that stops when its caller leaves.

A call into the tokenizer cannot be interrupted, and takes half a second and 100 MB or more for each MiB.
So a long text is counted in slices, and a very long one is encoded by a child process, which can be killed.
"""

import signal
import subprocess
import sys
from array import array
from concurrent.futures import CancelledError, Future
from functools import cache, partial
from pathlib import Path
from typing import Self

from moeserve.frontend.tokenizer import Tokenizer

MAX_THREAD_BYTES = 2**20

_SLICE_CHARS = 2**15
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add
_USUAL_BYTES_PER_TOKEN = 6  # or fewer


class Encoder:
    """One request's. The event loop leaves the `with` block, and the thread that is using it then stops."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._abandoned: Future[None] = Future()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._abandoned.set_result(None)

    def stop_if_abandoned(self) -> None:
        if self._abandoned.done():
            raise CancelledError

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        self.stop_if_abandoned()
        if len(data := text.encode()) <= MAX_THREAD_BYTES:
            return self._tokenizer.encode(text, add_special_tokens)
        command = [sys.executable, "-P", "-m", __name__, str(self._tokenizer.folder), str(add_special_tokens)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            self._abandoned.add_done_callback(lambda _: child.kill())
            ids, _ = child.communicate(data)
        self.stop_if_abandoned()
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, command)
        return array("I", ids).tolist()

    def overflowing_end(self, text: str, tokens: int) -> str | None:
        """An end of the text that is sure to hold more than so many tokens, if a quick count finds one."""
        if len(text.encode()) <= max(tokens * _USUAL_BYTES_PER_TOKEN, _SLICE_CHARS):
            return None
        # Padding repeats the same slice, and often no token spans the cut between two.
        ids_of = cache(partial(self.encode, add_special_tokens=False))
        found, later = 0, ""
        for end in range(len(text), 0, -_SLICE_CHARS):
            start = max(end - _SLICE_CHARS, 0)
            piece = text[start:end]
            is_clean_cut = not later or (piece == later and ids_of(piece * 2) == ids_of(piece) * 2)
            found += len(ids_of(piece)) - (0 if is_clean_cut else _TOKENS_PER_CUT)
            if found - (_TOKENS_PER_CUT if start else 0) > tokens:
                return text[start:]
            later = piece
        return None


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a draining server still finishes its requests
    encoded = Tokenizer(Path(sys.argv[1])).encode(sys.stdin.buffer.read().decode(), sys.argv[2] == "True")
    sys.stdout.buffer.write(array("I", encoded))
