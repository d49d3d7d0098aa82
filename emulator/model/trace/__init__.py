"""The record of a run, which is all that the diagnosis sees."""
