"""Diagnosing a real job from its text logs."""
