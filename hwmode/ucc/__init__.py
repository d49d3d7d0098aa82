"""A process group over the real UCC library, for builds of torch that have none."""
