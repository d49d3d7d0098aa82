name: A rank dies in the middle of an all-reduce
description: >-
  Some ranks get the sum and others an error, so they no longer agree on which step they are at.
world: 4
timeout: 5s
steps:
  - repeat: 5
    steps:
      - compute: 10ms
      - all_reduce: {bytes: 1MiB}
faults:
  - crash: {rank: 1, during: all_reduce, nth: 3}
expect:
  outcome: crash
  culprits: [1]
