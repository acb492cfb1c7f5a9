"""Hand a vector to a serving engine, and check that the engine applies it."""
