"""What no real scenario comes near. Past these, a file is refused before anything runs."""

FILE_BYTES = 1 << 20
NESTING = 40
VALUES = 200_000  # with every alias expanded
WORLD = 1 << 20
TENSOR_BYTES = 16 << 30
DIMENSIONS = 25
SECONDS = 10**9
