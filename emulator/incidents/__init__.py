"""Flight Recorder dumps: reading them into a trace, and writing them from one."""
