"""What a real rank logs as it runs, and how that becomes a trace."""
