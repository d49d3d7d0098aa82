"""What `torch.cuda`, `torch.accelerator` and their bindings answer in a rank with virtual GPUs."""
