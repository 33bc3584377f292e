"""Runs the copies that the scheduler plans: to and from host memory, and from prefill workers."""
