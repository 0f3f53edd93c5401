"""From run folders to tables and curves. Nothing here imports torch."""
