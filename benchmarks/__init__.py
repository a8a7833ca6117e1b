"""The benchmarks. Each runs from the root of the checkout, as `python -m benchmarks.<name>`."""
