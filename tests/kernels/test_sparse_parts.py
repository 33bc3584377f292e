"""The small kernels around sparse attention: partial RoPE, compressors, streams and n-gram tables."""

import mmap

import pytest
import torch

from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.residual.ngram_embedding import NGRAM_LOOKUP, HostTable
from tests.support.latent import sparse_parts


@pytest.mark.parametrize(
    "real", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["tiny", "real widths"]
)
def test_each_matches_its_reference(target, real):
    failures = [
        (operation.name, operation.describe(spec), why)
        for operation, spec in sparse_parts(target, real)
        if (
            why := operation.kernels[0].refusal(spec, target)
            or mismatch(operation, operation.kernels[0](spec, target), spec)
        )
    ]
    assert failures == []


def mapped(path, x, offset):
    path.write_bytes(bytes(offset) + x.view(torch.uint8).numpy().tobytes())
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return torch.frombuffer(pages, dtype=x.dtype, offset=offset).view(x.shape)


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16])
def test_rows_are_gathered_from_a_mapped_file(target, tmp_path, dtype):
    torch.manual_seed(0)
    scales = mapped(tmp_path / "scales", torch.randint(120, 130, (999, 8), dtype=torch.uint8), 3)
    values = mapped(tmp_path / "values", torch.randn(999, 256).to(dtype), 4104)
    table = HostTable(values, scales if dtype.itemsize == 1 else None)
    assert mismatch(NGRAM_LOOKUP, NGRAM_LOOKUP.kernels[0](table, target), table) is None


def test_runs_place_each_token_in_its_sequence():
    pages = ScatteredPages((9, 9, 9), 4, torch.device("cpu"))
    runs = Runs.of(pages.batch(decodes=[(3, 7), (0, 0)], chunks=[(1, 2, 6), (2, 0, 1)], width=2))
    assert runs.slots.tolist() == [3, 3, 0, 0, 1, 1, 1, 1, 2]
    assert runs.before.tolist() == [0, 1, 0, 1, 0, 1, 2, 3, 0]
    assert runs.ring_rows(3).tolist() == [11, 9, -1, -1, -1, 3, 4, 5, 6]
