"""The ranking protocol: dose, race, repair, confirm."""
