"""Vector files: one module per format, each converting its tool's layer numbers to ours."""

from steerguard.formats.pool import load_bank, load_sae, load_vectors

__all__ = ["load_bank", "load_sae", "load_vectors"]
