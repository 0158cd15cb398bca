"""What the targets share: which tiles live in memory, which stores share a pass, and the elementary functions."""
