"""A trained model: its files and their one loader, and evaluation, predictions, soups and export.

Training imports `model`, `files`, `loader`, `passes`, `scores` and `calibration`. Keep them light.
"""
