name: A node goes dark
description: >-
  A machine that loses power closes no connection, so the others wait out their whole timeout.
cluster: {nodes: 2, gpus_per_node: 2}
timeout: 10min
time_scale: 0.003
steps:
  - repeat: 3
    steps:
      - compute: 10s
      - all_reduce: {shape: [1024]}
faults:
  - node_loss: {node: 1, before: all_reduce, nth: 2, silent: true}
expect:
  outcome: crash
  culprits: [2, 3]
  time: {min: 10min}
