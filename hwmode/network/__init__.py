"""Real network faults: a network namespace for each rank, and a switch between them."""
