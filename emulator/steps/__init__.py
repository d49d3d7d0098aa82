"""A scenario's steps: one interpreter, which makes its calls through torch or without data."""
