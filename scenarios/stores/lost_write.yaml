name: A write to the store is lost
description: A set is never acknowledged, so its writer goes on while the readers wait for the key.
world: 3
timeout: 1s
steps:
  - control_all_gather: {key: addresses}
faults:
  - lost_write: {rank: 1, key: addresses/*}
expect:
  outcome: hang
  culprits: [1]
  findings: [lost-write]
