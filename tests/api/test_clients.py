"""An evaluator and a load tool, unmodified, against the real default model. `.ci/clients` installs them."""

import json
import os
import shutil
import subprocess

import pytest

from moeserve.checkpoint.hub import fetch_metadata
from moeserve.config.model import DEFAULT_MODEL
from tests.support.server import running_server

pytestmark = [
    pytest.mark.real_model,
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("lm_eval") and shutil.which("guidellm")), reason="run .ci/clients"),
]

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}
QUESTION = "Q: What is the capital of Spain?\nA: Madrid\nQ: What is the capital of {{country}}?\nA:"
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": list(CAPITALS.values()),
        "doc_to_target": "index",
        "metric_list": [{"metric": "acc"}],
    },
    "score": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{city}}",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{city}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def server():
    with running_server("--served-model-name", "m", "--max-model-len", 1024) as server:
        yield server


def run(folder, *command):
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "cache")}
    subprocess.run(command, cwd=folder, env=os.environ | offline, check=True)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_lm_eval_generates_and_scores_with_the_servers_tokenizer(server, tmp_path):
    rows = [
        {"country": country, "city": city, "index": i} for i, (country, city) in enumerate(CAPITALS.items())
    ]
    data = {"data_files": {"test": write_rows(tmp_path / "capitals.jsonl", rows)}}
    for name, task in TASKS.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | {"doc_to_text": QUESTION} | task))
    model = f"model=m,base_url={server.url}/v1/completions,tokenizer_backend=remote,max_length=1024"
    options = f"--tasks {','.join(TASKS)} --include_path . --batch_size 4 --output_path results"
    run(tmp_path, "lm_eval", "--model", "local-completions", "--model_args", model, *options.split())

    (report,) = tmp_path.glob("results/**/results*.json")
    results = json.loads(report.read_text())["results"]
    scores = (
        results["choose"]["acc,none"],
        results["score"]["acc,none"],
        results["write"]["exact_match,none"],
    )
    assert scores == (1, 1, 1)


def test_guidellm_gets_every_token_that_it_asks_for(server, tmp_path):
    run(
        tmp_path,
        *("guidellm", "run", "--disable-console-interactive"),
        *("--backend", f"kind=openai_http,target={server.url}"),
        *("--profile", "kind=concurrent,streams=2"),
        *("--constraint", "kind=max_requests,count=4"),
        *("--tokenizer", f"kind=huggingface_auto,model={fetch_metadata(DEFAULT_MODEL)}"),
        *("--data", "kind=synthetic_text,prompt_tokens=16,output_tokens=8"),
        *("--output", "kind=json,path=report.json"),
    )
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert not requests["errored"] and not requests["incomplete"]
    assert [request["output_tokens"] for request in requests["successful"]] == [8] * 4
    assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])
