name: A bit flips in one rank's gradient
description: Silent data corruption on one GPU reaches every replica through the next all-reduce.
world: 4
timeout: 5s
steps:
  - all_reduce: {shape: [4], value: 1}
faults:
  - bit_flip: {rank: 2, before: all_reduce, element: 1, bit: 22}
expect:
  outcome: mismatch
  culprits: [2]
  values: {all_reduce: [4, 4.5, 4, 4]}
