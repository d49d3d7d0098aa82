"""Ranks as threads of the calling process."""
