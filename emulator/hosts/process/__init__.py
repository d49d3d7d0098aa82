"""Ranks as processes."""
