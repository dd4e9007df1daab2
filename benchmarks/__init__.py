"""Speed and memory against plain Flax and PyTorch. Run `python -m benchmarks` in a clone."""
