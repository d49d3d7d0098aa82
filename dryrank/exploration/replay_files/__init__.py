"""The format of replay files, and writing one from a run."""
