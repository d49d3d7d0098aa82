name: A link is slower than the timeout
description: Congestion between two sites outlasts a timeout that was tuned within one.
world: 3
timeout: 2s
steps:
  - repeat: 3
    steps:
      - all_reduce: {}
faults:
  - delay: {rank: 2, by: 3s, before: all_reduce, nth: 2}
expect:
  outcome: timeout
  culprits: [2]
