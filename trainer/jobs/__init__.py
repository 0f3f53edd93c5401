"""Runs and builds as jobs on a Dask cluster, and the service that keeps them queued."""
