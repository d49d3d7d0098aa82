name: Ranks go on without a stalled helper
description: An evaluation worker hangs, and the trainers stop waiting for its score.
world: 3
timeout: 10s
groups: {trainers: [0, 1]}
steps:
  - store_set: {key: score, value: 0.93, ranks: 2}
  - try:
      - store_get: {key: score, timeout: 500ms}
  - all_reduce: {group: trainers}
faults:
  - stall: {rank: 2, before: store_set}
expect:
  outcome: ok
  ranks:
    0-1: {values: {all_reduce: 3}}
    2: {status: stuck}
