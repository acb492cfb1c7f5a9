"""Scoring and generation that hold a key-value cache between passes.

NDIF's sandbox would copy the cache at every pass, so these run only on a local model.
"""
