"""Finite feature maps whose inner products approximate a kernel."""
