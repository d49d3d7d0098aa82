"""Placing tensors on virtual GPUs, and running torch's functions on them."""
