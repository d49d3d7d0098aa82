"""What a real Python process below a run loads as it starts. It imports nothing of ours."""
