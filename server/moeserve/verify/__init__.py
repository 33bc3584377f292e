"""`moeserve verify`: runs text through the served kernels and through the references, a layer at a time."""
