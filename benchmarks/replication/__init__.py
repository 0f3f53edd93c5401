"""Our runs on PACS beside those of DCCL's authors: `python -m benchmarks.replication RUNS`."""
