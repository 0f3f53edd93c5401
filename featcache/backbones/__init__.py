"""Pre-trained networks: their weights, their layers and their frozen batch norms."""
