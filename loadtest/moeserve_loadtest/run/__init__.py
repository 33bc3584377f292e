"""Sends loads to a server."""
