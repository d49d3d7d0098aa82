name: One rank runs out of batches
description: >-
  A data set that does not divide evenly leaves the other ranks waiting in DDP's backward pass.
world: 4
timeout: 10s
script: uneven_batches.py
expect:
  outcome: hang
  culprits: [3]
