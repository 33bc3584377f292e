"""From settings to a runner that is ready to serve."""
