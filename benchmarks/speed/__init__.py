"""Our step, run and build against a plain baseline. Start it with `python -m benchmarks.speed`."""
