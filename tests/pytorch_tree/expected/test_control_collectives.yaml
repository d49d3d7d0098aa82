gpus: 4
counts: {passed: 13}
