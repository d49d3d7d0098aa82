"""The links between ranks: routes, transfer times and faults."""
