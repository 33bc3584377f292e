"""What it means for a kernel to match its reference."""

from moeserve_kernels.core.operation import relative_error
from moeserve_kernels.core.selection import allowed_error
from moeserve_kernels.formats.activations import as_seen
from moeserve_kernels.runtime.triton_launch import compile_ahead


def assert_matches(kernel_class, reference_class, spec, target, run):
    """`run(kernel)` gives rows. Their error against float32 is at most 1.5 times the reference's own."""
    assert kernel_class.refusal(spec, target) is None
    kernel = kernel_class(spec, target)
    if target.device.type == "cuda":
        compile_ahead(lambda: run(kernel))
    truth = as_seen(run(reference_class(spec, target.exact())))
    allowed = allowed_error(relative_error(as_seen(run(reference_class(spec, target))), truth))
    assert relative_error(as_seen(run(kernel)), truth) <= allowed
