name: Ranks are slow at random
description: >-
  On a shared machine any rank may be late for any step, and results must not depend on it.
world: 3
timeout: 10s
steps:
  - repeat: 20
    steps:
      - all_gather: {value: rank}
faults:
  - slow: {ranks: all, before: all_gather, by: 20ms, probability: 0.2}
expect:
  values: {all_gather: [[0], [1], [2]]}
