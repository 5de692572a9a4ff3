"""Kernel statistics: differentiable losses, and the tests built on them."""
