"""Turns a chat into the text of a prompt."""
