"""Checking what the user asks for, and turning it into a trial."""
