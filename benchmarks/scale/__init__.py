"""A test of scale, never of accuracy: both stages on tiny pictures under DomainNet's names."""
