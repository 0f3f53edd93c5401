"""Jobs on a Dask cluster, and the service that keeps one running. Only a job imports torch."""
