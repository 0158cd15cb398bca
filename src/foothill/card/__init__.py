"""Chip profiles, and the rules that the card enforces."""
