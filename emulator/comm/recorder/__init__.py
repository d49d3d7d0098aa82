"""Flight Recorder dumps of a trace, during a run or after it."""
