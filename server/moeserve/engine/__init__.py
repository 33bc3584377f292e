"""A rank: its loop, its runner, and the supervisor that starts it."""
