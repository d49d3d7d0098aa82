"""Injecting faults into a rank's torch.distributed calls."""
