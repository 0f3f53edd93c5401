"""Settings as given, and the one function that resolves them into a `RunSpec`."""
