name: A short pause does no harm
description: A long garbage collection freezes one rank, and the job should only lose that time.
world: 3
timeout: 10s
steps:
  - repeat: 20
    steps:
      - compute: 20ms
      - all_reduce: {}
faults:
  - stall: {rank: 0, at: 200ms, for: 500ms}
expect:
  values: {all_reduce: 6}
  counts: {all_reduce: 20}
  time: {min: 850ms, max: 1500ms}
