"""Random state that differs between ranks and repeats between runs."""
