"""Launch lines as vLLM's and SGLang's users write them, through `inspect` and on a tiny model."""

import json
import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from moeserve.cli import main
from tests.supervisor.test_nodes import free_run_of_ports
from tests.support.checkpoints import write_checkpoint
from tests.support.fake_traffic import open_streams
from tests.support.runners import random_prompt
from tests.support.server import running_server

SHARED = Path(__file__).parents[3] / "shared"
LINES = SHARED / "cases" / "launch-lines.jsonl"
PUBLISHED = [json.loads(line) for line in LINES.read_text().splitlines()] if LINES.exists() else []
# For each published line: data- and tensor-parallel sizes, "ep" for sharded experts, nodes, and drafts.
MEANINGS = [
    "\n    1x2",
    " 4x1 ep",
    " 1x2 mtp:1",
    " 1x1",
    " 1x1 mtp:1",
    " 8x1 ep",
    " 1x8 mtp:1",
    " 4x1 ep",
    " 1x8",
    " 1x2 mtp:2",
    " 1x1 mtp:3",
    " 1x2",
    "\n    1x16 n2",
    " 8x1 ep",
    " 1x8",
    " 1x8",
    " 1x1 mtp:3",
    " 1x8 ep dspark:7",
    " 1x4",
    " 1x8",
    " -",
    " 16x1 ep n2",
    " 1x8",
    " -",
    " 1x4",
    "\n    1x8 mtp:3",
    " 1x8 mtp:5",
    " 1x8 ep",
    " 1x8",
    " 1x8 mtp:3",
    " 8x1 ep",
    " 1x8 mtp:3",
    " 1x8",
    " 1x1 mtp:3",
    " 1x8",
    " 4x2 ep",
    " 4x8",
    "\n    1x8 mtp:3",
    " 1x4 ep",
    " 1x4",
    " 1x1 mtp:3",
    " 1x4 ep",
    " 1x8 dspark:3",
    " 8x1 ep n2\n",
]
# By line, what a refusal must name.
REFUSED = {
    20: "(?s)pipeline parallelism.*context parallelism",
    23: "separate draft model",
}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def write_published_config(folder, case):
    """Where the nearest config at hand is the BF16 model's, the name says what the format is."""
    for suffix, file in ((".json", "config.json"), (".hf_quant_config.json", "hf_quant_config.json")):
        if (path := SHARED / "configs" / (case["config"] + suffix)).exists():
            shutil.copy(path, folder / file)
    config = json.loads((folder / "config.json").read_text())
    if case["model"].endswith("FP8"):
        config.setdefault("quantization_config", FP8)
    if "Flash-Next-FP8" in case["model"]:  # the copy at hand has only a sample of this list
        config["quantization_config"]["modules_to_not_convert"] = [
            "*_attn.*",
            "*.shared_expert.*",
            "*.ple.*_proj",
        ]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(PUBLISHED)))
def test_a_published_line_keeps_its_meaning(number, tmp_path, capsys):
    case = PUBLISHED[number]
    write_published_config(tmp_path, case)
    words = [str(tmp_path) if word == case["model"] else word for word in shlex.split(case["arguments"])]
    code = main(["inspect", *words, "--gpu", "H200", "--json"])
    printed = capsys.readouterr()
    if number in REFUSED:
        assert code == 1 and re.search(REFUSED[number], printed.err)
        return
    assert code == 0, printed.err
    report = json.loads(printed.out)
    layout, drafts = report["memory"]["layout"], report["drafts"]
    found = [f"{layout['data_parallel_size']}x{layout['tensor_parallel_size']}"]
    found += ["ep"] * layout["enable_expert_parallel"] + [f"n{report['nnodes']}"] * (report["nnodes"] > 1)
    found += [f"{drafts['method']}:{drafts['num_speculative_tokens']}"] if drafts else []
    assert found == MEANINGS[number].split()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Half of an expert's 128 channels is no whole scale block."""
    return write_checkpoint(
        tmp_path_factory.mktemp("lines"), format="fp8", moe_intermediate_size=128, head_dim=128
    )


SGLANG_DRAFTS = "--speculative-algorithm NGRAM --speculative-num-draft-tokens 4"
VLLM_NODES = (
    "-dp 2 --data-parallel-size-local 1 --data-parallel-address 127.0.0.1 --data-parallel-rpc-port {port}"
)
SGLANG_NODES = "--tp 2 --dp 2 --enable-dp-attention --nnodes 2 --dist-init-addr 127.0.0.1:{port}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (f"--tp 2 {SGLANG_DRAFTS} --reasoning-config.reasoning_parser qwen3 --trust-remote-code", None),
        (VLLM_NODES, f"{VLLM_NODES} --headless --data-parallel-start-rank 1"),
        (SGLANG_NODES, f"{SGLANG_NODES} --node-rank 1"),
        (f"{VLLM_NODES} -dpr 1", f"{VLLM_NODES} -dpr 0"),
    ],
    ids=["one node", "vLLM's nodes", "SGLang's nodes", "an API on node 1"],
)
def test_each_spelling_serves(tiny, first, second):
    port, prompt = free_run_of_ports(), random_prompt(12)
    exact = "--dtype float32 --activation-quantization none --kv-cache-memory-bytes 16M"
    with ExitStack() as nodes:
        server, *_ = [
            nodes.enter_context(
                running_server(
                    "--model-path", tiny.folder, *f"{line} {exact}".format(port=port).split(), wait=False
                )
            )
            for line in filter(None, (first, second))
        ]
        server.wait_until_ready()
        request = {
            "prompt": prompt,
            "max_tokens": 6,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        reply = httpx.post(f"{server.url}/v1/completions", json=request, timeout=120).json()
    assert reply["choices"][0]["token_ids"] == tiny.greedy(prompt, 6)


@pytest.mark.slow
def test_under_hybrid_balancing_each_node_serves_and_drains(tiny):
    flags = ("-dp", 4, "-dpl", 2, "-ep", "-dph", "-dpp", free_run_of_ports())
    slow = {"fake": {"step_seconds": 0.02}, "wait": False}
    with (
        running_server(tiny.folder, *flags, **slow) as first,
        running_server(tiny.folder, *flags, "--data-parallel-start-rank", 2, **slow) as second,
    ):
        for node in (first, second):
            node.wait_until_ready()
        with open_streams(first.url, 2, 20) as short, open_streams(second.url, 4, 200) as long:
            assert re.search(r"num_requests_running\S* 4", httpx.get(f"{second.url}/metrics").text)
            first.process.terminate()
        assert (short, long) == ([("length", 20)] * 2, [("length", 200)] * 4)
        assert first.wait_for_exit() == second.wait_for_exit() == 0
