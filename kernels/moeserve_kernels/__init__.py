"""GPU kernels for quantised mixture-of-experts models, each with a torch reference.

There is a folder for each operation. The names in `moeserve_kernels.sparse_mla.__all__` are public and keep
working from release to release; every other module is internal.
"""
