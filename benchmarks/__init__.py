"""Speed and memory of each user-facing step. Run `python -m benchmarks`."""
