"""Virtual GPUs. The data stays on the CPU, and each storage carries a tag that names its device."""
