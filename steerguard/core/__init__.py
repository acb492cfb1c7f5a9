"""What every room uses: vectors, edits, positions, errors, hashing and statistics."""
