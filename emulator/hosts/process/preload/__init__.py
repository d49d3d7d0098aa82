"""Importing heavy modules once, before ranks are forked."""
