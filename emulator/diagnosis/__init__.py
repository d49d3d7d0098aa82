"""Turns a trace into findings. The same code serves emulated runs, hardware runs and dumps."""
