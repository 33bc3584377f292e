"""Runs the scheduler's plans on a model. The CPU and the GPU take the same path."""
