"""The seam into torch.distributed, which hardware mode shares."""
