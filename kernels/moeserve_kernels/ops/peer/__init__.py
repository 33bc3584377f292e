"""Collectives that store straight into other GPUs' memory. link.cuh has the protocol."""
