"""Stand-ins for torch's C++ backends, which hand each call to the client."""
