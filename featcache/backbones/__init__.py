"""Pre-trained networks: their weights, their taps and their frozen batch norms."""
