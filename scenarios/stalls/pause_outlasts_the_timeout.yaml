name: A pause is longer than the timeout
description: >-
  A virtual machine is frozen for a live migration, and wakes to find that its peers gave up.
world: 3
timeout: 1s
steps:
  - repeat: 3
    steps:
      - all_reduce: {shape: [1024]}
faults:
  - stall: {rank: 2, before: all_reduce, nth: 2, for: 2s}
expect:
  outcome: timeout
  culprits: [2]
