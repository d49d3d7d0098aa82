gpus: 4
counts: {passed: 2}
