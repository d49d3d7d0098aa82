"""Sending a function, and the state that it needs, to another interpreter."""
