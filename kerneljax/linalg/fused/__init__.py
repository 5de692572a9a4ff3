"""The sweep as one GPU kernel, generated from the same formulas that XLA runs on tiles."""
