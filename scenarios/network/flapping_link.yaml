name: A link keeps going down
description: A bad transceiver fails no operation, and makes the job many times slower.
world: 4
timeout: 1min
time_scale: 0.2
steps:
  - repeat: 20
    steps:
      - compute: 100ms
      - all_reduce: {shape: [1024]}
faults:
  - flap: {rank: 1, peers: 2, down: 2s, up: 250ms, at: 500ms}
expect:
  values: {all_reduce: 10}
  time: {min: 10s}
