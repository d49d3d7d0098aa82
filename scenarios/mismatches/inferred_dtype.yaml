name: One rank's tensor has another dtype
description: >-
  A count that is an int on one rank and a float on the others is summed as raw bits, with no error.
world: 4
timeout: 2s
steps:
  - all_reduce: {shape: [4], dtype: float32}
faults:
  - wrong_dtype: {rank: 3, before: all_reduce, dtype: int32}
expect:
  outcome: mismatch
  culprits: [3]
  ranks:
    all: {status: finished}
