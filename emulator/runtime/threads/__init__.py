"""The seams into `threading`, `queue` and `asyncio`, whose waits take virtual time."""
