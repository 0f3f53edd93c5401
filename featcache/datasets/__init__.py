"""Datasets as people have them: finding, listing, indexing, decoding, checking and fetching."""
