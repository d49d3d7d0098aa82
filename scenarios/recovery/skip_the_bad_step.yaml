name: Every rank skips a step with a NaN gradient
description: >-
  A guard that checks the gradients after they are reduced keeps the replicas alike and finite.
world: 3
backend: gloo
timeout: 30s
entry: guarded_training:train
args: [5]
faults:
  - nan: {rank: 1, before: all_reduce, nth: 3}
ignore: [corrupted-data]
expect:
  values: {skipped: [2], finite: true}
