"""Deciding which runs to make, handing them to workers, and confirming what they find."""
