"""What the server is sent, and when."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from tokenizers import Tokenizer

from moeserve_loadtest.settings import Load, Ramp
from moeserve_loadtest.workloads.arrivals import arrival_times
from tests.loadtest.mock_server import MockServer, Script


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def shared_words(*prompts):
    columns = zip(*(prompt.split() for prompt in prompts), strict=False)
    return next(index for index, words in enumerate(columns) if len(set(words)) > 1)


def real_count(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_random_prompts_have_exact_lengths_by_a_real_tokenizer(bench, tokenizer_folder, backend):
    flags = f"--backend {backend} --num-prompts 20 --input-len 300 --random-prefix-len 64 --output-len 2"
    with MockServer(root=str(tokenizer_folder), count=real_count(tokenizer_folder)) as server:
        result = bench(server.url, flags, "--save-detailed").result
    assert result["tokenizer_id"] == str(tokenizer_folder)
    assert result["input_lens"] == [364] * 20
    assert shared_words(*(seen.prompt for seen in server.requests)) == 64


@pytest.mark.parametrize(
    ("flags", "prefix", "suffix", "prefixes"),
    [
        ("", 256, 256, 10),
        (
            "--prefix-repetition-prefix-len 40 --prefix-repetition-suffix-len 9 "
            "--prefix-repetition-num-prefixes 4",
            40,
            9,
            4,
        ),
    ],
)
def test_prefix_repetition_uses_each_prefix_equally(bench, flags, prefix, suffix, prefixes):
    flags += " --dataset-name prefix_repetition --prefix-repetition-output-len 2 --num-prompts 20"
    with MockServer() as server:
        result = bench(server.url, flags, "--save-detailed").result
    assert (result["input_lens"], result["output_lens"]) == ([prefix + suffix] * 20, [2] * 20)
    prompts = [tuple(seen.prompt.split()) for seen in server.requests]
    assert list(Counter(words[:prefix] for words in prompts).values()) == [20 // prefixes] * prefixes
    assert len({words[prefix:] for words in prompts}) == 20


def test_lengths_are_near_and_flagged_when_words_are_not_the_servers_tokens(bench):
    with MockServer(count=len) as server:
        outcome = bench(server.url, "--num-prompts 20 --input-len 1000 --output-len 2")
    assert outcome.result["total_input_tokens"] == pytest.approx(20_000, rel=0.15)
    assert ("were asked for" in outcome.err) == (abs(outcome.result["total_input_tokens"] - 20_000) > 400)


def test_the_range_ratio_spreads_lengths_both_ways_and_the_seed_fixes_them(bench):
    flags = "--num-prompts 100 --input-len 100 --output-len 4 --random-range-ratio 0.5 --save-detailed"
    with MockServer() as server:
        first, second = (run["input_lens"] for run in bench(server.url, flags, "--num-runs", 2).runs)
    assert 50 <= min(first) < 60 and 140 < max(first) <= 150
    assert first == second


@pytest.mark.parametrize("source", ["random", "file"])
def test_warm_up_and_repeats_share_no_prefix(bench, tmp_path, source):
    path = write_jsonl(tmp_path / "p.jsonl", [{"prompt": f"Question {n} of three"} for n in range(3)])
    dataset = f"--dataset-path {path}" if source == "file" else "--input-len 20"
    with MockServer() as server:
        runs = bench(
            server.url, f"{dataset} --num-prompts 4 --num-warmups 2 --num-runs 2 --output-len 2"
        ).runs
    assert [run["completed"] for run in runs] == [4, 4]
    assert len({tuple(seen.prompt.split()[:3]) for seen in server.requests}) == 12


@pytest.mark.parametrize(("flag", "distinct"), [("", 2), ("--no-fresh-prompts", 1)])
def test_a_second_invocation_sends_new_text_unless_told_not_to(bench, flag, distinct):
    with MockServer() as server:
        for _ in range(2):
            bench(server.url, f"--num-prompts 1 --input-len 20 --output-len 2 --seed 7 {flag}")
    assert len({seen.prompt for seen in server.requests}) == distinct


def test_each_turn_carries_the_servers_replies_and_waits_its_delay(bench):
    flags = "--backend openai-chat --num-prompts 1 --input-len 30 --per-turn-input-len 4 --output-len 3"
    with MockServer() as server:
        result = bench(
            server.url, flags, "--multi-turn", "--multi-turn-delay-ms", 100, "--save-detailed"
        ).result
    last = server.requests[-1].body["messages"]
    assert [message["role"] for message in last] == ["user", "assistant"] * 2 + ["user"]
    assert last[:3] == server.requests[1].body["messages"]
    assert last[1]["content"] == " é é é"
    assert result["input_lens"] == [30, 37, 44]
    assert min(np.diff([seen.at for seen in server.requests])) >= 0.1


def test_a_failed_turn_ends_its_conversation(bench):
    with MockServer(lambda number: Script(fault="error" if number == 1 else None)) as server:
        result = bench(
            server.url, "--num-prompts 1 --multi-turn-num-turns 4 --input-len 9 --output-len 4"
        ).result
    assert (len(server.requests), result["completed"], result["failed"]) == (2, 1, 3)


def test_a_file_may_hold_messages_turns_and_sessions(bench, tmp_path):
    system, question = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}
    rows = [
        {"messages": [system, question, {"role": "assistant", "content": "A logged answer."}]},
        {"turns": ["One", "Two"]},
        {"session_id": 7, "prompt": "Three"},
        {"session_id": 7, "prompt": "Four"},
    ]
    flags = "--backend openai-chat --multi-turn --disable-shuffle --max-concurrency 1 --output-len 2"
    with MockServer() as server:
        bench(server.url, flags, "--dataset-path", write_jsonl(tmp_path / "p.jsonl", rows))
    assert server.requests[0].body["messages"] == [system, question]
    assert [seen.prompt for seen in server.requests[1:]] == [
        "One",
        "One  é é Two",
        "Three",
        "Three  é é Four",
    ]


def test_sharegpt_asks_for_its_answers_lengths_and_skips_unusable_entries(bench, tmp_path, tokenizer_folder):
    def entry(*texts):
        return {"conversations": [{"from": ("human", "gpt")[n % 2], "value": t} for n, t in enumerate(texts)]}

    question, answer = "what is the first rule of the road", "keep left and watch the light"
    entries = [
        entry(),
        entry("a", answer),
        entry("word " * 1100, answer),
        entry(question, answer, "and next", answer),
    ]
    (path := tmp_path / "sharegpt.json").write_text(json.dumps(entries, indent=2))
    flags = f"--dataset-name sharegpt --dataset-path {path} --tokenizer {tokenizer_folder} --disable-shuffle"
    with MockServer() as server:
        bench(server.url, flags, "--num-prompts", 1)
        conversations = bench(server.url, flags, "--num-prompts", 3, "--multi-turn").result
    assert (server.requests[0].prompt, server.requests[0].max_tokens) == (
        question,
        real_count(tokenizer_folder)(answer),
    )
    assert conversations["completed"] == 4


def test_a_trace_keeps_its_times_lengths_and_shared_blocks(bench, tmp_path):
    rows = [
        {"timestamp": 5400, "input_length": 70, "output_length": 3, "hash_ids": [1, 2, 4]},
        {"timestamp": 5000, "input_length": 90, "output_length": 2, "hash_ids": [1, 2, 3]},
        {"timestamp": 5600, "input_length": 20, "output_length": 4, "hash_ids": [5]},
    ]
    flags = "--dataset-name timed_trace --timed-trace-sec-multiplier 0.001 --save-detailed"
    with MockServer() as server:
        result = bench(server.url, flags, "--dataset-path", write_jsonl(tmp_path / "t.jsonl", rows)).result
    table = result["requests"]
    assert table["scheduled"] == [0, 0.4, 0.6]
    assert all(sent >= due for sent, due in zip(table["sent"], table["scheduled"], strict=True))
    assert (result["input_lens"], result["output_lens"]) == ([90, 70, 20], [2, 3, 4])
    first, second, third = (seen.prompt for seen in sorted(server.requests, key=lambda seen: seen.max_tokens))
    assert 64 <= shared_words(first, second) <= 66
    assert shared_words(first, third) <= 2


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_gaps_have_the_rate_and_spread_of_a_gamma_distribution(burstiness):
    times = arrival_times(Load(request_rate=50, burstiness=burstiness), 20_000, seed=1)
    gaps = np.diff(times, prepend=0)
    assert times[-1] == pytest.approx(400)
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness**-0.5, rel=0.04, abs=1e-6)


@pytest.mark.parametrize(("strategy", "middle"), [("linear", 50.5), ("exponential", 10)])
def test_a_ramp_passes_through_its_rates(strategy, middle):
    times = arrival_times(Load(burstiness=math.inf, ramp=Ramp(strategy, 1, 100)), 101, seed=0)
    assert 1 / np.diff(times, prepend=0)[[0, 50, 100]] == pytest.approx([1, middle, 100])


def test_a_rate_and_a_duration_set_the_number_of_requests(bench):
    with MockServer() as server:
        result = bench(server.url, "--request-rate 40 --duration 0.5 --input-len 9 --output-len 2").result
    assert result["completed"] == 20
    assert result["requests"]["scheduled"][-1] == pytest.approx(0.5)
