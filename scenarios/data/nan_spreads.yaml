name: One NaN reaches every rank
description: An overflow on one rank makes the loss NaN on all, and no log says where it began.
world: 4
timeout: 5s
steps:
  - all_reduce: {shape: [2]}
faults:
  - nan: {rank: 1, before: all_reduce}
expect:
  outcome: mismatch
  culprits: [1]
  values: {all_reduce: [.nan, 10]}
