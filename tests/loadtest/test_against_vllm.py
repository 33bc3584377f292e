"""Agreement with `vllm bench serve`. Needs `vllm-rs`, from vLLM's wheel, on the PATH."""

import json
import shutil
import subprocess

import pytest
from tokenizers import Tokenizer

from moeserve_loadtest.results.files import read_runs
from tests.loadtest.mock_server import MockServer, Script
from tests.loadtest.timing import retried

pytestmark = pytest.mark.skipif(shutil.which("vllm-rs") is None, reason="needs vllm-rs")
FLAGS = """--model mock --dataset-name random --random-input-len 64 --random-output-len 20 --num-prompts 12
    --max-concurrency 4 --goodput ttft:5000 --percentile-metrics ttft,tpot,itl,e2el
    --save-result --save-detailed"""


@pytest.mark.parametrize("tokenizer_folder", ["byte-level"], indirect=True)
@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
@retried
def test_the_same_flags_give_the_same_figures(bench, cli, tmp_path, tokenizer_folder, backend):
    tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    flags, path = f"{FLAGS} --backend {backend} --tokenizer {tokenizer_folder}", tmp_path / "vllm.json"
    # vllm-rs fails a stream that opens with a comment, and takes a role-only chunk for the first token.
    script = Script(first=0.2, gap=0.05, tokens_per_chunk=2, reasoning_chunks=3, preamble=False)
    with MockServer(
        script, count=lambda text: len(tokenizer.encode(text, add_special_tokens=False))
    ) as server:
        ours = bench(server.url, flags).result
        command = ["vllm-rs", "bench", "serve", "--base-url", server.url, "--result-filename", path]
        subprocess.run([*command, *flags.split()], check=True, capture_output=True)
    theirs = json.loads(path.read_text())
    same = ["completed", "total_output_tokens", "request_throughput", "request_goodput", "output_throughput"]
    same += [
        f"{word}_{name}_ms" for word in ("mean", "median", "p99") for name in ("ttft", "tpot", "itl", "e2el")
    ]
    assert {key: ours[key] for key in same} == pytest.approx({key: theirs[key] for key in same}, rel=0.05)
    assert theirs.keys() - ours.keys() <= {"steady_state", "max_model_len", "rtfx", "failed_requests"}
    assert len(read_runs(path)[0].requests.sent) == 12
    assert cli("compare", path, "result.json", "--max-regression", 5).status == 0
