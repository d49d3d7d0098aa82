"""Checking what the user asks for, and turning it into a `Trial`: a job with its expectations."""
