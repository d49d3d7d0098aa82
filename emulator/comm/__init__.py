"""The life cycle of collectives and messages, in virtual time."""
