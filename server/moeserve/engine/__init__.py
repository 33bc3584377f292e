"""A rank: its loop, its runner, and their start-up."""
