name: One NIC dies, and only the group on its rail hangs
description: >-
  Each GPU reaches the other nodes through its own NIC, so one replica's all-reduce stops, and the
  rest of the job then waits for it.
backend: nccl
cluster: {machine: dgx-h100, nodes: 2, gpus_per_node: 4, nics_per_node: 4}
mesh: {data: 2, tensor: 4}
timeout: 30s
time_scale: 0.1
steps:
  - repeat: 3
    steps:
      - compute: 20ms
      - all_reduce: {group: tensor}
      - all_reduce: {group: data}
faults:
  - cut: {nic: node1/nic2, before: all_reduce, nth: 3}
expect:
  outcome: hang
  culprits: [6]
  findings: [link-down]
  backends:
    gloo: {outcome: ok, culprits: [], findings: []}  # it uses only a node's first NIC
