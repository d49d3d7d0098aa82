"""A result as text, JSON, an HTML page or a Perfetto trace."""
