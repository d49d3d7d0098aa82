"""Limits that no real scenario comes near. A file that exceeds one is refused unrun."""

FILE_BYTES = 1 << 20
NESTING = 40
VALUES = 200_000  # with every alias expanded
WORLD = 1 << 20
TENSOR_BYTES = 16 << 30
DIMENSIONS = 25
SECONDS = 10**9
