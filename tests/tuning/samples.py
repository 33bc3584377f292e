"""Small experts on a pretend card, and the files that tuning reads."""

import os
from contextlib import contextmanager
from dataclasses import replace

import msgspec
import numpy as np
import torch

from moeserve.parallel.records import write_steps
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.gemm.base import GemmLoad
from moeserve_kernels.ops.gemm.triton_tiles import Tile
from moeserve_kernels.ops.moe.experts.fused import TritonExperts
from moeserve_kernels.tuning import schema
from moeserve_kernels.tuning import table as tables
from moeserve_kernels.tuning.lookup import Tuning
from tests.kernels.test_experts import experts_spec

SPEC = experts_spec("fp8", 4, 128, 128, 2, "cpu")
TARGET = Target(torch.device("cpu"), capability=90, num_sms=4)
FAST = Tile(16, 128, 4, 6)
CARD = "Some Card"
NOBODY = 65534
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 256,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 64,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def down_tile(tokens, **options):
    target = replace(TARGET, tuning=Tuning(CARD), **options)
    return TritonExperts(SPEC, target).down.tile(GemmLoad(tokens, 2 * tokens))


def store(path, buckets, **fields):
    key = TritonExperts(SPEC, TARGET).down.tuning_key(GemmLoad(1, 2))
    table = msgspec.structs.replace(tables.new_table(CARD), **fields)
    table.tiles[key] = {tokens: tile and schema.fields_of(tile) for tokens, tile in buckets.items()}
    tables.write_table(path, table)


def record(path, counts):
    path.parent.mkdir(exist_ok=True)
    write_steps(path, {"moe": np.array(counts, np.int32)})


@contextmanager
def locked(folder):
    folder.chmod(0)
    user = os.geteuid()
    os.seteuid(user or NOBODY)  # root may read anything
    try:
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o700)
