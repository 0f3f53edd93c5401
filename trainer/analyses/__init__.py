"""The papers' analyses: connectivity, t-SNE and class activation maps."""
