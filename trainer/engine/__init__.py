"""Carries out a `RunSpec`: the learner, the loop, validation and model selection."""
