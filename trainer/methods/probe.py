"""The linear probe. It takes no steps: `trainer/engine/probe.py` fits it to a cache."""

from trainer.methods.base import Method


class Probe(Method):
    """A linear classifier on a cache's embeddings, as `dccl probe` fits it."""

    selection = "validation"
