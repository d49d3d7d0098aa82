"""NCCL and UCC: backends whose operations queue on streams, and which connect on first use."""
