"""Exploring schedules and faults, and replaying what was found."""
