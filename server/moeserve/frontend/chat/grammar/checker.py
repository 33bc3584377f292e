"""Tries each grammar in a child process before a rank sees it.

A long chain of references overflows llguidance's stack, and a compile cannot be interrupted. In a child,
either costs only that request.
"""

import hashlib
import json
import queue
import resource
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from moeserve.ipc.grammar import PARSER_LIMITS

_CHILDREN = 2
_SPARE_CHILDREN = 6  # each loads the tokenizer, so one starts only when slow grammars hold the others
_PATIENCE_SECONDS = 1.0
_MEMORY_BYTES = 4 * 2**30
_REMEMBERED = 4096
_STACK_BYTES = 2**20  # at most half of what a rank's threads have, so what fits here fits there


class _Child:
    def __init__(self, tokenizer_file: Path) -> None:
        command = [sys.executable, "-P", __file__, str(tokenizer_file)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        self.stop = weakref.finalize(self, _stop, self._process)
        self._started = bool(self._read())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def problem(self, grammar: str, seconds: float) -> str:
        if not self._started:
            return "llguidance cannot read this model's tokenizer"
        assert self._process.stdin is not None
        deadline = threading.Timer(seconds, self._process.kill)
        deadline.start()
        try:
            print(json.dumps(grammar), file=self._process.stdin, flush=True)
            answer = self._read()
        except BrokenPipeError:
            answer = ""
        finally:
            deadline.cancel()
        if answer:
            return json.loads(answer)
        self.stop()
        if self._process.returncode == -signal.SIGKILL:
            return f"it takes more than {seconds:g} s to compile (--max-grammar-seconds)"
        return "its rules or references nest too deeply, or it needs too much memory, to compile"

    def _read(self) -> str:
        assert self._process.stdout is not None
        return self._process.stdout.readline()


def _stop(process: subprocess.Popen[str]) -> None:
    process.kill()
    process.communicate()


class GrammarChecker:
    """Thread-safe. Children start when first needed, and end when their input closes."""

    def __init__(self, tokenizer_file: Path, seconds: float) -> None:
        self._tokenizer_file = tokenizer_file
        self._seconds = seconds
        self._sound: set[bytes] = set()
        self._idle: queue.LifoQueue[_Child | None] = queue.LifoQueue()
        for _ in range(_CHILDREN):
            self._idle.put(None)
        self._spare_children = threading.Semaphore(_SPARE_CHILDREN)

    def problem(self, grammar: str) -> str:
        """What is wrong with the grammar; empty if nothing is."""
        digest = hashlib.sha256(grammar.encode()).digest()
        if digest in self._sound:
            return ""
        child, is_spare = None, False
        try:
            child = self._idle.get(timeout=_PATIENCE_SECONDS)
        except queue.Empty:
            if not (is_spare := self._spare_children.acquire(blocking=False)):
                child = self._idle.get()
        try:
            if child is None or not child.alive:
                child = _Child(self._tokenizer_file)
            problem = child.problem(grammar, self._seconds)
        finally:
            if is_spare:  # it ends with its last reference
                self._spare_children.release()
            else:
                self._idle.put(child)
        if not problem:
            if len(self._sound) >= _REMEMBERED:
                self._sound.clear()
            self._sound.add(digest)
        return problem


def _serve(tokenizer_file: Path) -> None:
    tokenizer = LLTokenizer(tokenizer_file.read_text(encoding="utf-8-sig"))
    print("ready", flush=True)
    for line in sys.stdin:
        matcher = LLMatcher(tokenizer, json.loads(line), log_level=0, limits=LLParserLimits(**PARSER_LIMITS))
        matcher.compute_bitmask()
        print(json.dumps(matcher.get_error()), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=(Path(sys.argv[1]),)).start()
