"""Builds a rank's share of a model from a checkpoint."""
