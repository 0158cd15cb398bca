"""Dense, variable-length and sparse attention."""
