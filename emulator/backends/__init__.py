"""How real backends and stores behave, as data and small rules."""
