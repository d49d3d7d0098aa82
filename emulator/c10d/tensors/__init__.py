"""A call's real tensors: reading and writing them, and catching races on them."""
