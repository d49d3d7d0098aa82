name: A spine switch reboots
description: The groups under one leaf go on. The one that spans both leaves times out first.
backend: nccl
cluster: {nodes: 4, gpus_per_node: 1, nodes_per_leaf: 2, spines: 2}
groups: {left: 0-1, right: 2-3}
timeout: 60s
time_scale: 0.3
steps:
  - repeat: 2
    steps:
      - compute: 1s
      - all_reduce: {group: left}
      - all_reduce: {group: right}
      - all_reduce
faults:
  - cut: {switch: spine1, before: all_reduce, nth: 3, for: 3min}
expect:
  outcome: timeout
  findings: [slow-link]
