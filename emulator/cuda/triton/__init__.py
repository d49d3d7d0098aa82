"""Triton's kernels, which run in Triton's own interpreter."""
