name: A whole node is taken away
description: A spot instance is reclaimed, and all its ranks die at the same moment.
cluster: {nodes: 2, gpus_per_node: 2}
timeout: 5s
steps:
  - repeat: 50
    steps:
      - compute: 20ms
      - all_reduce: {shape: [1024]}
faults:
  - node_loss: {node: 1, at: 500ms}
expect:
  outcome: crash
  culprits: [2, 3]
  ranks:
    2-3: {status: killed}
