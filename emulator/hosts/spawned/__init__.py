"""Emulating a program that starts its own ranks with `multiprocessing`."""
