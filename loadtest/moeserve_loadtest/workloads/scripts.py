"""What each conversation will say, as planned from the flags or read from a file."""

import itertools
import json
import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct

from moeserve_loadtest.errors import BenchError
from moeserve_loadtest.results.records import Message, text_of
from moeserve_loadtest.settings import Dataset
from moeserve_loadtest.workloads.rows import Row
from moeserve_loadtest.workloads.words import Words

FILE_OUTPUT_LEN = 256
RANDOM_TURNS = 3
# vLLM keeps the same ShareGPT entries, so that the two tools' figures can be compared.
SHAREGPT_FEWEST_TOKENS, SHAREGPT_MOST_INPUT, SHAREGPT_MOST_TOTAL = 4, 1024, 2048
ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
}


class Turn(Struct):
    """Either the user's own messages, or the length of a random prompt."""

    output_tokens: int
    messages: list[Message] = []
    input_tokens: int = 0
    blocks: list[int] = []  # prompts that share leading blocks share a prefix


class Script(Struct):
    turns: list[Turn]
    at: float = 0.0
    prefix: int = 0  # which of the shared prefixes it opens with


def random_scripts(dataset: Dataset, input_len: int, output_len: int, count: int | None) -> Iterator[Script]:
    rng = np.random.default_rng(dataset.seed)

    def vary(length: int) -> int:
        spread = int(length * dataset.range_ratio)
        return int(rng.integers(length - spread, length + spread + 1))

    later_turns = 0 if dataset.turns is None else (dataset.turns or RANDOM_TURNS) - 1
    lengths = [input_len] + [dataset.turn_input_len or input_len] * later_turns
    for prefix in _prefix_order(dataset, count or dataset.num_prefixes):
        yield Script([Turn(vary(output_len), input_tokens=vary(length)) for length in lengths], prefix=prefix)


def _prefix_order(dataset: Dataset, count: int) -> Iterator[int]:
    """Endless. Each stretch of `count` requests uses the prefixes equally often."""
    order, shuffle = (
        [i * dataset.num_prefixes // count for i in range(count)],
        random.Random(dataset.seed).shuffle,
    )
    while True:
        if dataset.shuffle:
            shuffle(order)
        yield from order


def file_scripts(rows: list[Row], dataset: Dataset, output_len: int | None) -> list[Script]:
    """The user's own requests, or a trace. In a multi-turn run, rows of one session are one conversation."""
    scripts: dict[object, Script] = {}
    for index, row in enumerate(rows):
        session = row.fields.get("session") if dataset.turns is not None else None
        script = Script([], row.seconds(dataset.trace_seconds) if dataset.self_timed else 0.0)
        script = scripts.setdefault(index if session is None else str(session), script)
        output_tokens = output_len or row.count("output_tokens")
        if not output_tokens and dataset.name == "timed_trace":
            raise row.error("found no output_length; give one in every row, or pass --output-len")
        script.turns += _turns(row, output_tokens or FILE_OUTPUT_LEN)
    first = min(script.at for script in scripts.values())
    cut = [Script(script.turns[: dataset.turns or None], script.at - first) for script in scripts.values()]
    return sorted(cut, key=lambda script: script.at)


def sharegpt_scripts(
    rows: list[Row], dataset: Dataset, output_len: int | None, words: Words, context: float
) -> Iterator[Script]:
    """Each question asks for as many tokens as its recorded answer has."""
    if words.tokenizer is None and output_len is None:
        raise BenchError("ShareGPT takes its lengths from a tokenizer: pass --tokenizer or --output-len.")
    single = dataset.turns is None
    room = min(context - words.overhead, SHAREGPT_MOST_TOTAL if single else math.inf)
    for row in rows:
        turns, used = [], 0
        exchanges = (pair for pair in itertools.pairwise(_messages(row)) if _is_exchange(*pair))
        for question, answer in itertools.islice(exchanges, 1 if single else dataset.turns or None):
            asked, answered = words.count(text_of(question)), output_len or words.count(text_of(answer))
            used += asked + answered
            in_range = SHAREGPT_FEWEST_TOKENS <= asked <= SHAREGPT_MOST_INPUT
            usual = in_range and (output_len or answered >= SHAREGPT_FEWEST_TOKENS)
            if used > room or not asked or not answered or (single and not usual):
                break
            turns.append(Turn(answered, [question]))
        if turns:
            yield Script(turns)


def block_size(scripts: list[Script]) -> int:
    """The smallest power of two at which every row's hash_ids cover its prompt."""
    turns = (turn for script in scripts for turn in script.turns if turn.blocks)
    most = max((turn.input_tokens / len(turn.blocks) for turn in turns), default=1.0)
    return 1 << max(0, math.ceil(math.log2(most)))


def _turns(row: Row, output_tokens: int) -> list[Turn]:
    fields = row.fields
    if "messages" in fields:
        messages = _messages(row)
        while messages and messages[-1]["role"] == "assistant":  # a logged answer is not part of the request
            messages.pop()
        if not messages:
            raise row.error("the messages hold no question")
        return [Turn(output_tokens, messages)]
    if "turns" in fields or "prompt" in fields:
        prompts = _list(row, "turns") if "turns" in fields else [fields["prompt"]]
        if not prompts or not all(type(prompt) in (str, int, float) for prompt in prompts):
            raise row.error("a prompt must be text")
        return [Turn(output_tokens, [{"role": "user", "content": _valid(str(text))}]) for text in prompts]
    if input_tokens := row.count("input_length"):
        blocks = _list(row, "hash_ids") if "hash_ids" in fields else []
        if not all(isinstance(block, int) for block in blocks):
            raise row.error("hash_ids must be whole numbers")
        return [Turn(output_tokens, input_tokens=input_tokens, blocks=[block % 2**64 for block in blocks])]
    raise row.error("found no prompt, messages, turns or input_length")


def _messages(row: Row) -> list[Message]:
    """Takes OpenAI's role and content, or ShareGPT's from and value."""
    if "messages" not in row.fields:
        raise row.error("found no conversations; for a file of prompts, pass --dataset-name custom")
    messages = []
    for entry in _list(row, "messages"):
        message = {key.lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}
        role = str(message.pop("from", None) or message.get("role") or "").strip().lower()
        if not role:
            raise row.error("a message has no role")
        if "value" in message:
            message = {"content": message["value"]}
        messages.append(_valid(message | {"role": ROLES.get(role, role)}))
    return messages


def _is_exchange(question: Message, answer: Message) -> bool:
    return (question["role"], answer["role"]) == ("user", "assistant")


def _list(row: Row, name: str) -> list[Any]:
    value = row.fields[name]
    try:
        value = json.loads(value) if isinstance(value, str) else value  # a CSV cell
    except ValueError as error:
        raise row.error(f"{name} is not valid JSON ({error})") from error
    if not isinstance(value, list):
        raise row.error(f"{name} must be a list")
    return value


def _valid(value: Any) -> Any:
    """Scraped text holds halves of surrogate pairs, which cannot be sent as UTF-8."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
