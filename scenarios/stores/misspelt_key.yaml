name: A rank waits for a key that nobody sets
description: The writer and one reader spell a key differently.
world: 3
timeout: 1s
steps:
  - store_set: {key: dataset_ready, ranks: 0}
  - store_wait: {key: dataset_ready, ranks: 1}
  - store_wait: {key: dataset-ready, ranks: 2}
expect:
  outcome: hang
  culprits: [2]
  findings: [key-never-set]
