"""`moeserve bench kernels`: each operation at real shapes, set against the card's measured limits."""
