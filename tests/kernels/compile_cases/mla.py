from moeserve_kernels.mla import MLA
from moeserve_kernels.rows import Fp8Format
from tests.support.latent import mla_spec


def launch_all(target):
    spec = mla_spec(target, heads=64, output_format=Fp8Format())
    for kernel in MLA.kernels:
        if not kernel.refusal(spec, target):
            MLA.probe(kernel(spec, target), spec)
