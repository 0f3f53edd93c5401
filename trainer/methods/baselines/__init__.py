"""The methods that the papers compare with, a file each. docs/baselines.md describes them."""
