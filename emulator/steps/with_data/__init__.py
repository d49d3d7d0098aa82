"""Steps as ordinary torch.distributed calls on real tensors, emulated or on hardware."""
