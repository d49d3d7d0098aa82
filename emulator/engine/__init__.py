"""Ranks, groups, stores and deadlines in virtual time, on SimPy."""
