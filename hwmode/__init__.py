"""Real process groups. Internal: programs use the names that `dryrank` exports."""
