"""Faster products, attention and head for the CPU. They are put only into a model's twin."""
