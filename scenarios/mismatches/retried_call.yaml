name: A rank makes a call twice
description: >-
  A retry wrapper repeats a collective on one rank, which then waits for ranks that have finished.
world: 3
timeout: 2s
steps:
  - repeat: 3
    steps:
      - all_reduce: {}
faults:
  - repeat: {rank: 2, before: all_reduce, nth: 2}
expect:
  outcome: hang
  culprits: [2]
  ranks:
    2: {counts: {all_reduce: 4}}
