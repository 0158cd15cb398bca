"""The tile language and its targets."""
