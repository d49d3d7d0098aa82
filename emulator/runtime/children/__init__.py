"""The threads and processes that a rank starts."""
