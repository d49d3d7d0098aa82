name: A rank stops early
description: Early stopping looks at the local loss, so one rank leaves while the others go on.
world: 3
timeout: 5s
steps:
  - all_reduce: {}
  - exit: {ranks: 1}
  - compute: 200ms
  - all_reduce: {}
expect:
  outcome: hang
  culprits: [1]
  findings: [left-early]
