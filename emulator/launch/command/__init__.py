"""`dryrank exec`: running a real command, and emulating each set of ranks that it starts."""
