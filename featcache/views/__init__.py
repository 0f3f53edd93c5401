"""Augmented views: drawn as parameters on the host, rendered as batches on the device."""
