"""One folder for each operation: its torch reference, and the kernels that must match it."""
