"""Measures any OpenAI-compatible server, and moeserve over gRPC.

The public interfaces are `moeserve bench` and its result files. Every module here is internal.
"""
