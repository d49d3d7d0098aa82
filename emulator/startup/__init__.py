"""What a real Python process below a run loads as it starts."""
