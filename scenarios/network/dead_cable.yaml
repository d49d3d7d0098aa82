name: A rank is cut off for good
description: A dead cable leaves every process healthy and every rank waiting.
world: 4
timeout: 10min
time_scale: 0.003
steps:
  - repeat: 5
    steps:
      - all_reduce: {shape: [1024]}
faults:
  - partition: {rank: 3, before: all_reduce, nth: 3}
expect:
  outcome: hang
  culprits: [3]
  findings: [link-down]
