"""What a rank does to make a call, faults included. It does not import torch."""
