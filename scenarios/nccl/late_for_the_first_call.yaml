name: Rank 0 is late for a group's first call
description: >-
  NCCL connects in the first collective. While rank 0 is still starting, the others time out in the
  store, waiting for its id. From torch 2.15 they wait for it where they make the group.
world: 3
backends: [nccl]
timeout: 10min
time_scale: 0.005
steps:
  - all_reduce
faults:
  - late_start: {rank: 0, by: 15min}
expect:
  outcome: timeout
  culprits: [0]
  ranks:
    1-2: {error: "setting up NCCL communicator|wait timeout"}
