"""Putting each of torch's operators on a stream of a virtual GPU."""
