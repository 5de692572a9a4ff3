"""Choosing where to observe next: Bayesian optimisation and active learning."""
