"""Runs the scheduler's plans on a model. The CPU and the GPU take the same path."""

from moeserve.engine.runner.startup import build_runner

__all__ = ["build_runner"]
