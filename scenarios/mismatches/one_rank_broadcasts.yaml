name: One rank takes another branch
description: Code under `if rank == 3` calls a collective that the others do not.
world: 4
timeout: 1s
steps:
  - barrier: {}
  - all_reduce: {shape: [20, 10], ranks: 0-2}
  - broadcast: {shape: [20, 10], src: 0, ranks: 3}
expect:
  outcome: mismatch
  culprits: [3]
  findings: [kind-mismatch]
