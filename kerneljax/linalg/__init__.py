"""Tile sweeps and solvers. They take functions that compute tiles, and know no kernels."""
