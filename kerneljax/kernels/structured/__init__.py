"""Kernels on strings, graphs and sets, and the encodings that they read."""
