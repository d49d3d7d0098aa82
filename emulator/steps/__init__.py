"""A scenario's steps as a program: ordinary torch.distributed calls, emulated or real."""
