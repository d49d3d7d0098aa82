name: Every rank receives before it sends
description: A ring of blocking calls has nobody to go first.
world: 3
timeout: 1s
steps:
  - recv: {src: previous}
  - send: {dst: next}
expect:
  outcome: hang
  culprits: [0, 1, 2]
  findings: [deadlock]
