"""The stages of `benchmarks/gpu.sh`. Only a stage's own process needs more than plain Python."""
