"""The stand-in for `ProcessGroupGloo`."""
