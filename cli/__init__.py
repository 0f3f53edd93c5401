"""The `dccl` command. Its flags are public; this package's Python names are not."""
