"""CUDA C++ for Hopper, compiled at run time by NVRTC: it needs no toolkit and no headers but our own."""
