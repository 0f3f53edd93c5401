"""Using a trained model: evaluation, predictions, soups and export."""
