"""Making an exploration's runs in other processes, here or on Ray."""
