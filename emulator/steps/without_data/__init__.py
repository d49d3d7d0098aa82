"""Steps with `data: false`: each rank is a generator that drives the client, without torch."""
