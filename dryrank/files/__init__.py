"""Writing output files without losing the user's."""
