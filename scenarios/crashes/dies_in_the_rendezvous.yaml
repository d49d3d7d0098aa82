name: A rank dies while the group is connecting
description: >-
  A faulty driver kills one rank at start-up, and the others time out on a key of the store.
world: 3
timeout: 2s
steps:
  - barrier: {}
faults:
  - crash: {rank: 2, during: init_process_group}
expect:
  outcome: crash
  culprits: [2]
  ranks:
    0-1: {status: failed, error: timeout}
  backends:
    nccl: {ranks: {0-1: {status: [stuck, failed]}}}  # only nccl2 times out inside NCCL
