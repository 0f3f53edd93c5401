"""Which weights a run ends with, chosen on source validation alone."""
