"""The Dockerfile and the Compose files, without a container engine."""

import json
import os
import shlex
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from moeserve.cli.flags import parse_settings
from tests.deploy import dockerfile
from tests.deploy.chart import container_of, render
from tests.deploy.tools import DEPLOY, lacking, program, run

IMAGE = dict(dockerfile.instructions())
ENTRYPOINT = json.loads(IMAGE["ENTRYPOINT"])
# Triton builds its launchers in this way, before any GPU is involved.
BUILD_A_LAUNCHER = """
from triton.runtime.build import compile_module_from_src
compile_module_from_src('''#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher"};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }''', "launcher")
"""


def test_lint():
    run("hadolint", "--failure-threshold=style", dockerfile.DOCKERFILE)


@pytest.mark.parametrize(
    ("files", "device", "values_file"),
    [(["compose.yaml"], "cpu", "cpu-trial"), (["compose.yaml", "gpu.yaml"], "cuda", None)],
)
def test_compose(files, device, values_file):
    flags = [f"--file={DEPLOY}/compose/{name}" for name in files]
    environment = os.environ | {"MODEL": "some/model", "FLAGS": "-dp 2 --max-model-len 8K"}
    services = json.loads(run("docker-compose", *flags, "config", "--format=json", env=environment))[
        "services"
    ]
    server = services["moeserve"]
    assert Path(server["build"]["context"], server["build"]["dockerfile"]) == dockerfile.DOCKERFILE
    assert server["build"]["args"] == {"DEVICE": device}
    assert server["image"] == container_of(render(values_file), "server")["image"]
    assert server["image"].startswith(f"moeserve:{version('moeserve')}")

    settings = parse_settings([*ENTRYPOINT[2:], *server["command"]])
    assert (settings.model.model, settings.parallel.data_parallel_size) == ("some/model", 2)
    assert [port["target"] for port in server["ports"]] == [settings.api.port, settings.api.grpc_port]
    (job,) = yaml.safe_load((DEPLOY / "compose/prometheus.yaml").read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"moeserve:{settings.api.port}"]}]
    for service in services.values():
        assert all(
            Path(volume["source"]).is_file() for volume in service["volumes"] if volume["type"] == "bind"
        )


@pytest.fixture
def root(tmp_path):
    if os.geteuid() or subprocess.call([program("unshare"), "--mount", "--net", "true"]):
        lacking("root, with mount and network namespaces")
    yield tmp_path / "root"
    shutil.rmtree(tmp_path / "root", ignore_errors=True)  # it is large, and pytest would keep it


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_install_steps_give_a_server_that_runs_unprivileged_on_a_read_only_root(root, tiny_model, tmp_path):
    wheels_are_local = {"CPU_INDEX": "https://pypi.org/simple"} if "PIP_FIND_LINKS" in os.environ else {}
    dockerfile.build(root, {"DEVICE": "cpu"} | wheels_are_local)

    mounts = {"/model": tmp_path / "model"}
    shutil.copytree(tiny_model, mounts["/model"])
    run("chmod", "-R", "a+rX", mounts["/model"])
    for volume in json.loads(IMAGE["VOLUME"]):
        mounts[volume] = tmp_path / Path(volume).name
        run("cp", "-a", root / volume.lstrip("/"), mounts[volume])  # as Docker fills a new volume
    health_check = shlex.join(json.loads(IMAGE["HEALTHCHECK"].partition("CMD ")[2]))
    body = json.dumps({"prompt": "a", "max_tokens": 5, "ignore_eos": True})
    script = f"""
        set -e
        cd {IMAGE["WORKDIR"]}
        if touch /var/tmp/file; then exit 1; fi
        python -c {shlex.quote(BUILD_A_LAUNCHER)}
        python -c 'import ctypes; ctypes.CDLL("libibverbs.so.1")'
        {shlex.join(ENTRYPOINT)} /model --kv-cache-memory-bytes 32M >&2 &
        until {health_check} >&2; do kill -0 $!; sleep 1; done
        curl --fail --silent 127.0.0.1:8000/v1/completions --json '{body}'
        kill $!
        wait $!
    """
    reply = dockerfile.enter(
        root, script, dockerfile.final_environment(), mounts, user=IMAGE["USER"], sealed=True
    )
    assert json.loads(reply)["usage"]["completion_tokens"] == 5
    assert list(mounts["/cache/kernels"].glob("triton/*/launcher*.so"))
