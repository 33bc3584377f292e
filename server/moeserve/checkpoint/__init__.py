"""Reads a checkpoint: its config, and its tensors in whichever format they were published."""
