name: The watchdog ends the ranks that wait
description: >-
  A rank hangs in its data loader. The others are aborted soon after the timeout, with a
  message that does not name the rank.
world: 4
backends: [nccl]
timeout: 10min
time_scale: 0.01
steps:
  - repeat: 3
    steps:
      - all_reduce: {shape: [1024]}
faults:
  - stall: {rank: 2, before: all_reduce, nth: 3}
expect:
  outcome: hang
  culprits: [2]
  ranks:
    0-1,3: {status: failed, error: "Watchdog caught collective operation timeout"}
  time: {min: 10min}
