"""The parts that models are made of. They own weights and call kernels."""
