"""The feature cache: datasets, views, backbones, the sketch, stores and building."""
