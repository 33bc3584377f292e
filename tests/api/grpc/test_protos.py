import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from moeserve.v1 import inference_pb2, inference_pb2_grpc

ROOT = Path(__file__).parents[3]


def test_the_stubs_are_those_of_the_proto_file(tmp_path):
    pytest.importorskip("grpc_tools")
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={tmp_path / 'set'}"]
    subprocess.run([*command, "moeserve/v1/inference.proto"], cwd=ROOT / "protos", check=True)
    (fresh,) = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in fresh.message_type:
        for field in (field for each in (message, *message.nested_type) for field in each.field):
            field.ClearField("json_name")  # stubs leave out the default
    assert FileDescriptorProto.FromString(inference_pb2.DESCRIPTOR.serialized_pb) == fresh, (
        "run protos/generate"
    )
    assert all(
        hasattr(inference_pb2_grpc.InferenceServicer, method.name) for method in fresh.service[0].method
    )


def test_the_stubs_load_under_the_oldest_libraries_that_we_allow():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = dict(line.split(">=") for line in dependencies if line.startswith(("protobuf>=", "grpcio>=")))
    needed = {
        "protobuf": re.search(r"Protobuf Python Version: (\S+)", Path(inference_pb2.__file__).read_text())[1],
        "grpcio": inference_pb2_grpc.GRPC_GENERATED_VERSION,
    }
    for name, version in needed.items():
        assert [*map(int, version.split("."))] <= [*map(int, floors[name].split("."))]


@pytest.mark.skipif(not shutil.which("buf"), reason="needs buf")
def test_buf_lint():
    subprocess.run(["buf", "lint"], cwd=ROOT / "protos", check=True)
