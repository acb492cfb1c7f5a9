"""All that knows nnsight and transformers: score, record, generate and gradient, under an edit."""
