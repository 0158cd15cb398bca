"""Matrix products, and the parts of them that convolutions share."""
