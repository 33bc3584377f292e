"""Compiles and launches kernels: Triton, CUDA C++ and the CPU's."""
