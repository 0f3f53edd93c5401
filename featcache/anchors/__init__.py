"""Anchors through one interface, from two sources: a cache, or a live frozen network."""
