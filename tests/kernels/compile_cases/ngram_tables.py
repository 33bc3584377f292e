import torch

from moeserve_kernels.ops.residual.ngram_embedding import NGRAM_LOOKUP, HostTable


def launch_all(target):
    def zeros(width, dtype=torch.uint8):
        return torch.zeros(16, width, dtype=dtype)

    mxfp4, nvfp4 = HostTable(zeros(128), zeros(8)), HostTable(zeros(80), zeros(10, torch.float8_e4m3fn))
    for table in (mxfp4, nvfp4):
        NGRAM_LOOKUP.probe(NGRAM_LOOKUP.kernels[0](table, target), table)
