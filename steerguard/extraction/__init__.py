"""What is extracted from a model's states: candidates (CAA, instruction, SAE) and the shared basis."""
