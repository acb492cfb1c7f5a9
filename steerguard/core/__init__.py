"""What every room uses: vectors, edits, positions, errors, hashing and statistics."""

import lazy_loader

# `steerguard.stats` is public, and `--help` should not wait for its imports.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["stats"])
