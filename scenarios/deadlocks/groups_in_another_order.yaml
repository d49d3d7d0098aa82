name: Two groups are used in opposite orders
description: >-
  A refactoring reorders two collectives on one rank, and each side waits in the other's second.
world: 3
timeout: 1s
groups: {loss: all, metrics: all}
steps:
  - all_reduce: {group: metrics, ranks: 2}
  - all_reduce: {group: loss}
  - all_reduce: {group: metrics, ranks: 0-1}
expect:
  outcome: hang
  culprits: [2]
