import os
import subprocess
import sys

from tests.support.server import PYTHONPATH


def test_a_closed_pipe_ends_a_command_quietly(tmp_path):
    (tmp_path / "load.json").write_text('{"version": 1, "layers": {"moe": {"experts": [1], "ranks": [1]}}}')
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "moeserve", "place-experts", "load.json", "--ranks=1", "-o", "out.json"]
    environment = os.environ | {"PYTHONPATH": PYTHONPATH}
    result = subprocess.run(command, cwd=tmp_path, env=environment, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")
