name: A rank starts after the others gave up
description: One node is still pulling its container image when the rendezvous times out.
world: 3
backends: [gloo, ucc]  # the original NCCL waits without limit for any rank but 0
timeout: 1s
steps:
  - barrier: {}
faults:
  - late_start: {rank: 2, by: 2s}
expect:
  outcome: timeout
  culprits: [2]
