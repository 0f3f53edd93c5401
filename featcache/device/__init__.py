"""The CPU or a GPU: choosing one, and getting data to it in time."""
