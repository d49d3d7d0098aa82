"""From an imported trace to a short scenario that ends in the same fault."""
