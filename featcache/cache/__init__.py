"""A cache on disk: its manifest and tables; building, finding and reading it."""
