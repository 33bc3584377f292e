"""What it means for a kernel to match its reference."""

from moeserve_kernels.core.selection import excess_error
from moeserve_kernels.formats.activations import as_seen
from moeserve_kernels.runtime.triton_launch import compile_ahead


def assert_matches(kernel_class, reference_class, spec, target, run):
    """`run(kernel)` gives rows. Neither all of them nor any one strays much further than the reference."""
    assert kernel_class.refusal(spec, target) is None
    kernel = kernel_class(spec, target)
    if target.device.type == "cuda":
        compile_ahead(lambda: run(kernel))
    truth = as_seen(run(reference_class(spec, target.exact())))
    reference = as_seen(run(reference_class(spec, target)))
    excess = excess_error(as_seen(run(kernel)), reference, truth)
    assert excess is None, excess
