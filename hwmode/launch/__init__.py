"""Starting real ranks: the coordinator, its supervisors, and the connections between them."""
