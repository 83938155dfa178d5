"""Speed and memory targets. Run each from the repository's root, as in `python -m benchmarks.serving`."""
