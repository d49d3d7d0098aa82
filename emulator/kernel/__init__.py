"""Virtual time, tasks and choices, on SimPy. It knows nothing of torch.distributed."""
