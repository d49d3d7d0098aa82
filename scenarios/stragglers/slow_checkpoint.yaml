name: Rank 0 saves for longer than the timeout
description: >-
  One rank writes a checkpoint to a slow disk while the others wait in the next collective.
world: 4
timeout: 10min
time_scale: 0.002
steps:
  - all_reduce: {}
  - barrier: {}
faults:
  - slow: {rank: 0, before: barrier, by: 20min}
expect:
  outcome: timeout
  culprits: [0]
