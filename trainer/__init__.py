"""Training from the cache: methods, the loop, sweeps and reports."""
