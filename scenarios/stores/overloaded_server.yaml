name: The store answers one rank too slowly
description: Thousands of ranks overload the store, and a key arrives after its readers gave up.
world: 3
timeout: 1s
steps:
  - store_set: {key: config, value: ready, ranks: 0}
  - store_get: {key: config, ranks: 1-2}
faults:
  - store_slow: {rank: 0, before: store_set, by: 2s}
expect:
  outcome: timeout
  culprits: [0]
