"""What a real rank writes down as it runs, and how that becomes a trace."""
