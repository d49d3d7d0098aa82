gpus: 4
counts: {passed: 48, skipped: 14}
