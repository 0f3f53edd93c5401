"""Using what training made: evaluating, predicting, exporting and combining."""
