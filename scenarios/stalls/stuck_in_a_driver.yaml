name: A rank stalls for good
description: >-
  A GPU falls off the bus; its process lives on, and ten minutes later the others time out.
world: 4
timeout: 10min
time_scale: 0.003
steps:
  - repeat: 5
    steps:
      - compute: 1s
      - all_reduce: {shape: [1024]}
faults:
  - stall: {rank: 1, before: all_reduce, nth: 4}
expect:
  outcome: hang
  culprits: [1]
  findings: [stalled]
  time: {min: 10min, max: 21min}
  ranks:
    1: {status: stuck}
