name: One slow rank sets the pace
description: >-
  A GPU that overheats never fails, and makes every step of every rank three times as long.
world: 4
timeout: 10s
steps:
  - repeat: 10
    steps:
      - compute: 25ms
      - all_reduce: {shape: [1024]}
faults:
  - slow: {rank: 3, before: all_reduce, by: 50ms, for: forever}
expect:
  time: {min: 750ms, max: 800ms}
