gpus: 2
counts: {passed: 25}
