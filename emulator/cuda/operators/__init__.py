"""CPU stand-ins for the kernels that torch has only for CUDA."""
