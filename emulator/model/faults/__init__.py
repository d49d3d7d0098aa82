"""What can be made to go wrong, and when. Emulated and real ranks share all of it."""
