"""Triton device functions that every attention kernel shares: online softmax, split-KV merge and RoPE."""
