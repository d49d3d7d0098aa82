"""TCPStore, FileStore and HashStore, as the engine holds them."""
