name: One rank runs out of memory
description: >-
  An unusually long batch exhausts one GPU, and its error drowns among those of its peers.
world: 4
timeout: 5s
steps:
  - repeat: 3
    steps:
      - all_gather_into_tensor: {shape: [512]}
      - compute: 10ms
      - reduce_scatter_tensor: {shape: [512]}
faults:
  - raise: {rank: 3, before: all_gather, nth: 2, error: OutOfMemoryError, message: out of memory}
expect:
  outcome: crash
  culprits: [3]
  ranks:
    3: {status: failed, error: "^OutOfMemoryError: out of memory"}
