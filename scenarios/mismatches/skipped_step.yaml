name: A rank skips a step
description: >-
  One rank drops a batch with a bad loss, and from then on sums its gradients with the wrong step's.
world: 4
timeout: 2s
steps:
  - repeat: 4
    steps:
      - all_reduce: {shape: [1024]}
  - barrier: {}
faults:
  - skip: {rank: 1, before: all_reduce, nth: 2}
expect:
  outcome: mismatch
  culprits: [1]
