"""pdb in a rank, which has no terminal of its own."""
