"""The only room that knows nnsight and transformers: record states, score answers and generate, under an edit."""
