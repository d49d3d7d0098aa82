"""Ranks whose processes something else has started, and which attach themselves to the engine."""
