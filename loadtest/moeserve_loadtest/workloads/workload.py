"""Puts a dataset and a load together: the conversations of one run, each with its arrival time."""

import itertools
import math
import random
import secrets
from collections.abc import Iterable

from msgspec import Struct

from moeserve_loadtest.errors import BenchError
from moeserve_loadtest.results.records import Request
from moeserve_loadtest.settings import Dataset, Load
from moeserve_loadtest.workloads import scripts
from moeserve_loadtest.workloads.arrivals import arrival_times, expected_count
from moeserve_loadtest.workloads.rows import Row
from moeserve_loadtest.workloads.scripts import Script
from moeserve_loadtest.workloads.words import Words
from moeserve_loadtest.workloads.writer import PromptWriter

NUM_PROMPTS, INPUT_LEN, OUTPUT_LEN = 1000, 1024, 128
SUFFIX_LEN = 256  # what follows a repeated prefix
SHAREGPT_POOL = 10_000  # the entries to tokenise for a run that has no set count


class Conversation(Struct):
    """Each request holds only its own turn's messages."""

    at: float
    turns: list[Request]


class Plan(Struct):
    """Prompts are written as they are needed, so a run may be as long as it likes."""

    conversations: Iterable[Conversation]
    requests: int | None
    input_len: int | None  # these two describe the random dataset
    output_len: int | None


class Workload:
    def __init__(self, dataset: Dataset, rows: list[Row], words: Words, max_model_len: int | None) -> None:
        self._dataset, self._rows, self._words = dataset, rows, words
        self._context = max_model_len or math.inf
        self._was_sent = False

    def plan(self, load: Load) -> Plan:
        """Lengths and arrivals follow the seed alone, so runs can be compared. The text is new each time."""
        fresh = self._dataset.fresh
        salt = 0 if fresh is False else secrets.randbits(63)
        tag_from_lap = math.inf if fresh is False else 0 if fresh or self._was_sent else 1
        self._was_sent = True
        return self._plan(load, salt, tag_from_lap, self._dataset.self_timed)

    def warm_up(self, load: Load, count: int) -> Plan:
        """Requests like the load's, all at once, that share no prefix with it."""
        load = Load(num_prompts=count, input_len=load.input_len, output_len=load.output_len)
        return self._plan(load, secrets.randbits(63), tag_from_lap=0, self_timed=False)

    def overflow(self, load: Load) -> str | None:
        """Why the server would refuse this load's random prompts, if it would."""
        if not self._dataset.is_random:
            return None
        longest = sum(length + int(length * self._dataset.range_ratio) for length in self._lengths(load))
        longest += self._dataset.prefix_len
        if longest <= self._context:
            return None
        return f"Requests of up to {longest:,} tokens do not fit the server's context of {self._context:,}."

    def _plan(self, load: Load, salt: int, tag_from_lap: float, self_timed: bool) -> Plan:
        dataset, count = self._dataset, load.num_prompts or expected_count(load)
        source: Iterable[tuple[int, Script]]
        if dataset.is_random:
            lengths, size = self._lengths(load), count or (None if load.duration else NUM_PROMPTS)
            pool, source = [], zip(itertools.repeat(0), scripts.random_scripts(dataset, *lengths, size))
        else:
            lengths, pool = None, self._pool(load, count)
            source = ((lap, script) for lap in itertools.count() for script in pool)
        if self_timed:
            count = min(count or len(pool), len(pool))
        elif not count and not load.duration:
            count = NUM_PROMPTS if dataset.is_random or dataset.name == "sharegpt" else len(pool)

        times: Iterable[float] = itertools.repeat(0.0)
        requests = None
        if count:
            source = list(itertools.islice(source, count))
            requests = sum(len(script.turns) for _, script in source)
            times = [script.at for script in pool] if self_timed else arrival_times(load, count, dataset.seed)
        block = dataset.trace_block or scripts.block_size(pool)
        writer = PromptWriter(self._words, (salt, dataset.seed), dataset, block, tag_from_lap)
        timed = zip(times, source, strict=False)
        conversations = (Conversation(at, writer.requests(script, lap)) for at, (lap, script) in timed)
        return Plan(conversations, requests, *(lengths or (None, None)))

    def _lengths(self, load: Load) -> tuple[int, int]:
        """The defaults shrink to fit a small model."""
        output_len = load.output_len or int(min(OUTPUT_LEN, self._context / 4))
        usual = SUFFIX_LEN if self._dataset.name == "prefix_repetition" else INPUT_LEN
        room = self._context - output_len - self._dataset.prefix_len
        return load.input_len or max(1, int(min(usual, room))), output_len

    def _pool(self, load: Load, count: int | None) -> list[Script]:
        dataset, shuffle = self._dataset, random.Random(self._dataset.seed).shuffle
        if dataset.name != "sharegpt":
            pool = scripts.file_scripts(self._rows, dataset, load.output_len)
            if dataset.shuffle and not dataset.self_timed:
                shuffle(pool)
            return pool
        rows = list(self._rows)
        if dataset.shuffle:
            shuffle(rows)
        usable = scripts.sharegpt_scripts(rows, dataset, load.output_len, self._words, self._context)
        pool = list(itertools.islice(usable, count or (SHAREGPT_POOL if load.duration else NUM_PROMPTS)))
        if not pool:
            raise BenchError(f"{dataset.path} holds no question and answer of a usable length.")
        return pool
