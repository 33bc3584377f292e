from moeserve_kernels.delta import DELTA
from moeserve_kernels.gating import GATING, GatingSpec
from moeserve_kernels.rows import Fp8Format
from tests.support.qwen import delta_spec


def launch_all(target):
    cases = [
        (DELTA, delta_spec(target, 2, 4, 128, drafts=2, output_format=Fp8Format())),
        (GATING, GatingSpec(4096, output_format=Fp8Format())),
    ]
    for operation, spec in cases:
        operation.probe(operation.kernels[0](spec, target), spec)
