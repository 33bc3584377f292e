from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.ops.residual.mhc import MHC
from moeserve_kernels.ops.residual.mhc.synthetic import mhc_spec


def launch_all(target):
    cases = [
        (MHC, mhc_spec(target, 4096, False, Fp8Format())),
        (MHC, mhc_spec(target, 5120, True, Fp8Format())),
    ]
    for operation, spec in cases:
        kernel = next(kernel for kernel in operation.kernels if not kernel.refusal(spec, target))
        operation.probe(kernel(spec, target), spec)
