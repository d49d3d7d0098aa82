"""The `dryrank` command's parts."""
