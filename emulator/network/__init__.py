"""The cluster: its parts, the links that traffic crosses, and how long that takes.

Times here are nanoseconds, and bandwidths bytes a nanosecond, which is GB/s.
"""
