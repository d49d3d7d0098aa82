"""Making one run under a given schedule, judging it, and comparing it with another."""
