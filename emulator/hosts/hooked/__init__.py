"""What the start-up hook runs in a real process, until that attaches itself to the engine."""
