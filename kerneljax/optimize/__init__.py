"""Learning hyperparameters. Models are known here only by their `loss` and optional hooks."""
