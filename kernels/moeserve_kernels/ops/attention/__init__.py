"""Attention over paged caches, dense and sparse, and what feeds it."""
