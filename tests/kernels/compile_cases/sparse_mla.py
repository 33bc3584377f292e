import torch

from moeserve_kernels.formats.latent_cache import FORMATS
from moeserve_kernels.ops.attention.indexer import INDEXER, IndexerSpec
from moeserve_kernels.ops.attention.sparse_mla import SPARSE_MLA
from moeserve_kernels.ops.attention.sparse_mla.reference import SparseSpec
from moeserve_kernels.ops.attention.window.fused import HopperWindowAttention
from moeserve_kernels.ops.attention.window.synthetic import window_spec
from moeserve_kernels.ops.residual.ngram_embedding import NGRAM_LOOKUP, HostTable
from tests.kernels.test_window import MODELS, run_step
from tests.support.latent import sparse_parts


def launch_all(target):
    caches = (FORMATS["v4.1-fp4"], 32), (FORMATS["v4"], 128)
    table = HostTable(torch.zeros(9, 256, dtype=torch.float8_e4m3fn), torch.zeros(9, 8, dtype=torch.uint8))
    cases = [
        (SPARSE_MLA, SparseSpec(64, 512, 0.1, caches, sinks=torch.zeros(64))),
        (
            INDEXER,
            IndexerSpec(
                32, FORMATS["index-fp8"], 64, 1, 512, 100, block=8, top_blocks=2048, fp8_queries=True
            ),
        ),
        (NGRAM_LOOKUP, table),
        *dict(sparse_parts(target, real=True)).items(),
    ]
    for operation, spec in cases:
        kernel = next(kernel for kernel in operation.kernels if not kernel.refusal(spec, target))
        operation.probe(kernel(spec, target), spec)
    if target.capability == 90:
        attention = HopperWindowAttention(window_spec(target, **MODELS["V4.1"]), target)
        for tokens in (1, 140):
            run_step(attention, (9,), {"decodes": [(1, 9)] * tokens})
