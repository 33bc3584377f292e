"""What an operation is, and how a kernel is chosen for it and checked."""
