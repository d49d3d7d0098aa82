"""Running a trial, emulated or on hardware, and judging it against its expectations."""
