"""Inside a real rank: the seams that record its calls and fire its faults."""
