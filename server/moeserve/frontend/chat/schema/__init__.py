"""Reads JSON schemas, and rewrites them into what llguidance can enforce."""
