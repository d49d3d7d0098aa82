gpus: 4
counts: {passed: 119, skipped: 2}
