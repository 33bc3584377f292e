"""What a run measured: its records, metrics, files and comparisons."""
