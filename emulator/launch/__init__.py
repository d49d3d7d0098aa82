"""Putting hosts, seams and the engine together for a run, and taking them apart."""
