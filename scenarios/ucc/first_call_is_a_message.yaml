name: A group's first call is a message
description: >-
  UCC connects all the members in their first call, so two stages hang on a send while a third
  has nothing to do.
world: 3
backends: [ucc]
timeout: 30min
time_scale: 0.002
steps:
  - send: {dst: 1, ranks: 0}
  - recv: {src: 0, ranks: 1}
expect:
  outcome: hang
  culprits: [2]
