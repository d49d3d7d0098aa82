name: A result is read before its wait
description: An optimizer steps on a gradient whose asynchronous all-reduce has not ended.
world: 2
timeout: 5s
steps:
  - compute: {for: 500ms, ranks: 1}
  - all_reduce: {async_op: true, as: gradient}
  - read: {tensor: gradient, ranks: 0}
  - wait: gradient
expect:
  outcome: race
  culprits: [0]
