name: Two stages send before they receive
description: It works in tests with small activations, and hangs at the real batch size.
world: 2
backend: nccl
timeout: 10min
time_scale: 0.01
steps:
  - send: {dst: 1, ranks: 0}
  - recv: {src: 0, ranks: 1}
  - send: {dst: 0, ranks: 1}
  - recv: {src: 1, ranks: 0}
  - send: {dst: next, bytes: 16MiB}
  - recv: {src: previous, bytes: 16MiB}
expect:
  outcome: hang
