"""The fault checker: `python -m benchmarks.faults`. See docs/failures.md."""
