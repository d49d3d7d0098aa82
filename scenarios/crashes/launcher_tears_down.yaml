name: The launcher ends the ranks that are left
description: >-
  Under torchrun one failure kills every rank, even one that was in the middle of a checkpoint.
world: 3
timeout: 10s
teardown: true
steps:
  - barrier: {}
  - compute: 200ms
  - raise: {message: the data set is corrupt, ranks: 1}
  - compute: 5s
expect:
  outcome: crash
  culprits: [1]
  time: {max: 1s}
  ranks:
    0,2: {status: killed}
