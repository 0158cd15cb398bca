"""Tools for porting programs to the card."""
