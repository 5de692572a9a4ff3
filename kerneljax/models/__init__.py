"""Fitted functions and the methods that fit them."""
