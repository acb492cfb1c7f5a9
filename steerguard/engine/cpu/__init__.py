"""Faster products, attention and head for the CPU. They are never put into a user's own model."""
