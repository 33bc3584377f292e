from dataclasses import replace

from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.ops.attention.mla import MLA
from moeserve_kernels.ops.attention.mla.synthetic import mla_spec


def launch_all(target):
    spec = mla_spec(target, heads=16, positions=64, output_format=Fp8Format())
    best = next(kernel for kernel in MLA.kernels if not kernel.refusal(spec, target))
    for mode in (target, replace(target, deterministic=True)):
        MLA.probe(best(spec, mode), spec)
