"""The layouts that kernels share: weights, activations, pages and cache rows."""
