name: A NIC comes up at a fraction of its speed
description: Nothing fails. Every step is slower, as a ring goes at the pace of its slowest link.
backend: nccl
cluster: {gpu: a100, nodes: 3, gpus_per_node: 2, nics_per_node: 1, nic: 100Gbps}
steps:
  - repeat: 2
    steps:
      - all_reduce: {bytes: 2MiB}
faults:
  - throttle: {nic: node2/nic0, to: 10Gbps}
expect:
  outcome: ok
  findings: [slow-part]
  time: {min: 4ms}
