"""Firing a rank's faults at its calls, whether the rank is emulated or real."""
