"""Kernels, and the algebra that combines them."""
