"""Running a trial, emulated or on hardware, building its `Result`, and checking or comparing it."""
