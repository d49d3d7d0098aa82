"""The seams into torch and the standard library. Private torch names stay in here."""
