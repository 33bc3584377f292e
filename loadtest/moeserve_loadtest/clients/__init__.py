"""Clients: each sends a request and times its stream."""
