"""Timings beside the peers. Run `python -m benchmarks` for all, or name some: `... gp matvec`."""
