name: Ranks agree over the store
description: Launchers and checkpointers coordinate through the store, where no collective can help.
world: 3
timeout: 10s
steps:
  - control_broadcast: {key: run_id, value: run-17, src: 0, as: run_id}
  - control_all_gather: {key: hosts, value: "host-{rank}", as: hosts}
  - control_all_sum: {key: samples, amount: 100, as: samples}
  - control_barrier: ready
expect:
  values: {run_id: run-17, hosts: [host-0, host-1, host-2], samples: 300}
