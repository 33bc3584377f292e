"""Nothing that is read from a socket or a file can run code."""

import ast
import re

import pytest

from tests.support.server import ROOT

PICKLES = re.compile(
    r"\b(\w*pickle|dill|marshal|shelve|joblib|multiprocessing|ProcessPoolExecutor|(send|recv)_pyobj)\b"
    r"|\b(gather_object|all_gather_object|\w+_object_list)\b"
    r"|\b(torch(\.jit)?\.(load|save)|torch\.distributed\.rpc|yaml\.unsafe_load)\b"
)


def pickling_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.alias | ast.keyword):
            names = [node.name if isinstance(node, ast.alias) else node.arg or ""]
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            names = [f"{node.value.id}.{node.attr}"]
        else:
            names = [node.attr] if isinstance(node, ast.Attribute) else []
        yield from filter(PICKLES.search, names)


def test_the_server_uses_nothing_that_pickles():
    files = [path for folder in ("server", "kernels") for path in (ROOT / folder).rglob("*.py")]
    assert files and [(path, name) for path in files for name in pickling_names(path.read_text())] == []


@pytest.mark.parametrize(
    "source",
    [
        "import pickle",
        "from multiprocessing import Queue",
        "from torch import load",
        "torch.distributed.broadcast_object_list(x)",
        "dist.all_gather_object(x, y)",
        "self._socket.recv_pyobj()",
        "np.load(path, allow_pickle=True)",
    ],
)
def test_the_search_finds(source):
    assert list(pickling_names(source))
