"""Where a rank's code runs: on a thread, or in a process."""
