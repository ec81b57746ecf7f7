"""Benchmarks of the product beside its baselines. Run `python -m benchmarks` from a clone."""
