name: Traffic is lost in one direction
description: >-
  A firewall rule drops one direction, so the sender carries on while the receiver times out.
world: 2
backends: [gloo]  # the others have yet to connect
timeout: 1min
time_scale: 0.03
steps:
  - send: {dst: 1, ranks: 0}
  - recv: {src: 0, ranks: 1}
faults:
  - partition: {rank: 0, one_way: true, after: init_process_group}
expect:
  outcome: hang
  ranks:
    0: {status: finished}
    1: {status: failed, error: Timed out}
