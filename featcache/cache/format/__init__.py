"""What a cache is on disk: its identity, its manifest and its files."""
