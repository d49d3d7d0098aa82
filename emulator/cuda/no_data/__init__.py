"""Running a program whose large tensors have shapes and no values."""
