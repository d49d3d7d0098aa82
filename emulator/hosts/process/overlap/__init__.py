"""Letting a rank compute before its turn, for as long as no other rank could tell."""
