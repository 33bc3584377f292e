"""Starts the server's processes, connects them, watches them and ends them. It never imports torch."""
