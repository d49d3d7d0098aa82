"""The record of a run, which is the only input of the diagnosis."""
