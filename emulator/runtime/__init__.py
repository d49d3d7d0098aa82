"""The seams into Python: time, threads, processes and random state."""
