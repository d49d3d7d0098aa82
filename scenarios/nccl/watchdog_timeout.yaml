name: The watchdog ends the ranks that wait
description: >-
  A rank hangs in its data loader. The others are aborted a minute after the timeout, with a
  message that names the collective and not the rank.
world: 4
backend: nccl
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
    0-1,3: {status: failed, error: "Watchdog caught collective operation timeout.*SeqNum=3"}
  time: {min: 11min}
