"""Keeping a run without data from changing any file. It sees its own changes, and leaves none."""
