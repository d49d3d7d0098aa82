gpus: 2
