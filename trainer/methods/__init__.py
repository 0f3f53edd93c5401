"""Methods: each a small module from a batch to named loss terms."""
