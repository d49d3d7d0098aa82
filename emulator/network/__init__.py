"""The cluster: its parts, the links that traffic crosses, and how long that takes.

Times here are in nanoseconds. Bandwidths are in bytes per nanosecond, which equals GB/s.
"""
