"""The `Work` objects and futures that emulated calls return."""
