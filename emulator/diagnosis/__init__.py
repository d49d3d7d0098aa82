"""Trace in, findings out."""
