"""The part of a marked test that runs inside each rank."""
