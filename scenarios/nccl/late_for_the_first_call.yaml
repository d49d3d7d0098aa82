name: Rank 0 is late for a group's first call
description: >-
  NCCL connects in the first collective. While rank 0 prepares the data, the others time out in the
  store, waiting for its id. From torch 2.15 it has connected before, and the watchdog ends them.
world: 3
backend: nccl
timeout: 10min
time_scale: 0.005
steps:
  - compute: {for: 15min, ranks: 0}
  - all_reduce
expect:
  outcome: timeout
  culprits: [0]
  ranks:
    1-2: {error: "setting up NCCL communicator|Watchdog caught collective operation timeout"}
