"""`moeserve inspect`: what a checkpoint is, and what serving it would take."""

from moeserve.cli.inspection.command import main

__all__ = ["main"]
