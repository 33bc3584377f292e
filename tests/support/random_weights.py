from moeserve_kernels.synthetic import random_weight  # noqa: F401
