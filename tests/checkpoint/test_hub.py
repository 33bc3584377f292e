"""Downloads, from a stand-in for the hub on the loopback interface."""

import gzip
import json
from pathlib import Path

import pytest

from moeserve.checkpoint.hub import fetch_metadata
from moeserve.errors import StartupError
from tests.support.hub import headers_only, mock_hub

OFFICIAL = Path(__file__).parents[1] / "fixtures" / "official"
V4_TENSORS = (
    Path(__file__).parents[3] / "shared/cases/deepseek/deepseek-v4-flash-0731-reap160.headers.json.gz"
)
FILES = {
    "config.json": b"{}",
    "chat_template.jinja": b"{{ messages }}",
    "model.safetensors.index.json": b'{"weight_map": {"a": "part-1.safetensors"}}',
    "inference/config.json": b"{}",
    "preprocessor_config.json": b"{}",
    "part-1.safetensors": bytes(300_000),
    "consolidated.safetensors": b"a second copy",
    "pytorch_model.bin": b"and a third",
}
CLIENT = """
import json, sys
from moeserve.checkpoint import config, hub
from moeserve.errors import StartupError

def listing(folder):
    return sorted(path.name for path in folder.iterdir())

def refusal(*arguments):
    try:
        hub.fetch_metadata(*arguments)
    except StartupError as error:
        return str(error)

reports = []
print(json.dumps({
    "small": listing(hub.fetch_metadata("us/tiny")),
    "all": listing(hub.fetch_weights("us/tiny", progress=lambda *report: reports.append(report))),
    "reports": reports,
    "refusals": [refusal("us/absent"), refusal("us/gated"), refusal("us/tiny", "absent-branch")],
    "torch": "torch" in sys.modules,
}))
"""


def run_client(hub, **environment):
    done = hub.python("-c", CLIENT, **environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_downloads(tmp_path):
    with mock_hub({"us/tiny": FILES}, tmp_path) as hub:
        first = run_client(hub)
        next(tmp_path.rglob("preprocessor_config.json")).unlink()
        offline = run_client(hub, HF_HUB_OFFLINE="1")
        next(tmp_path.rglob("chat_template.jinja")).unlink()
        incomplete = hub.python("-c", CLIENT, HF_HUB_OFFLINE="1")
    small = ["chat_template.jinja", "config.json", "model.safetensors.index.json"]
    assert first["small"] == [*small, "preprocessor_config.json"]
    assert offline["all"] == [*small, "part-1.safetensors"]
    assert first["reports"][-1] == ["Downloading", 300_000, 300_000]
    for message, cause in zip(first["refusals"], ("neither a folder", "gated:", "no revision"), strict=True):
        assert cause in message
    assert "not in the download cache" in offline["refusals"][0]
    assert "The download cache lacks chat_template.jinja" in incomplete.stderr
    assert not first["torch"]


INSPECT_EACH = """
import sys
from moeserve.cli import main

for name in sys.argv[1:]:
    main(["inspect", name, "--gpu", "H200"])
"""


def inspect_on_hub(home, config, variants, shards):
    """The reports, and a refusal on each line."""
    repositories = {f"us/v{i}": headers_only(config, each, shards) for i, each in enumerate(variants)}
    with mock_hub(repositories, home) as hub:
        done = hub.python("-c", INSPECT_EACH, *repositories)
    assert not [file for file in hub.downloaded if file.endswith(".safetensors")]
    return done.stdout, done.stderr.splitlines()


def renamed(tensors, old, new):
    return {new if name == old else name: entry for name, entry in tensors.items()}


def test_tensors_are_checked_from_the_hubs_headers(tmp_path):
    folder, name = OFFICIAL / "qwen3_moe.modelopt-fp8", "model.layers.0.mlp.experts.1.up_proj.weight"
    data = (folder / "model.safetensors").read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    good = {key: (one["dtype"], one["shape"]) for key, one in header.items() if key != "__metadata__"}
    bad = [
        renamed(good, name, f"{name}s"),
        good | {name: ("F8_E4M3", [3, 5])},
        good | {name: ("F8_E5M2", good[name][1])},
        good | {f"{name}_extra": ("F32", [1])},
    ]
    config = json.loads((folder / "config.json").read_text())
    report, refusals = inspect_on_hub(tmp_path, config, [good, *bad], shards=3)
    assert report.count("going by the tensors") == 1
    assert [name in refusal for refusal in refusals] == [True] * len(bad)


@pytest.mark.slow
@pytest.mark.skipif(not V4_TENSORS.exists(), reason="needs the published tensor list")
def test_the_published_tensors_of_deepseek_v4(tmp_path):
    published = json.loads(gzip.decompress(V4_TENSORS.read_bytes()))
    good, name = published["tensors"], "layers.41.ffn.experts.159.w2.scale"
    variants = [good, renamed(good, name, f"{name}s")]
    report, (refusal,) = inspect_on_hub(tmp_path, published["config"], variants, shards=46)
    assert report.count("going by the tensors") == 1 and "41.ffn.experts.159.w2" in refusal


def test_paths_that_are_no_checkpoint_folder(tmp_path):
    assert fetch_metadata(str(tmp_path)) == tmp_path
    (tmp_path / "model.gguf").touch()
    with pytest.raises(StartupError, match="is a file"):
        fetch_metadata(str(tmp_path / "model.gguf"))
    with pytest.raises(StartupError, match="neither a folder"):
        fetch_metadata(str(tmp_path / "absent"))
