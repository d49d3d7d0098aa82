gpus: 4
