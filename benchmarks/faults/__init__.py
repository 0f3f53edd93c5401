"""Seeded faults in real caches, runs, reports, exports and the service."""
