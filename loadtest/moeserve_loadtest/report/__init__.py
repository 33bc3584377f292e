"""Reports of saved results."""
