name: A rank makes two calls in the other order
description: Iterating over a set gives each process its own order of collectives.
world: 3
timeout: 1s
steps:
  - all_reduce: {shape: [8]}
  - all_gather: {shape: [8]}
faults:
  - swap: {rank: 0, before: all_reduce}
expect:
  outcome: mismatch
  culprits: [0]
