"""Ranks as generators, for steps that need no tensors."""
