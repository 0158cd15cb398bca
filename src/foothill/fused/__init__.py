"""The card's fused operators, as torch compositions."""
