"""Saved models: the archive, and the way between a pytree and its description."""
