"""The errors that dryrank raises for its own reasons."""


class InputError(ValueError):
    """The target or an option is wrong, so nothing was run."""


class MachineError(RuntimeError):
    """This machine lacks what the run needs."""


class Skipped(MachineError):
    """The run is not meant for this backend or this mode, which does not fail a suite."""


class UnsupportedError(NotImplementedError):
    """Raised inside a rank that asks for something the emulator cannot model."""


class StepLimit(SystemExit):
    """Ends a rank, as `sys.exit(0)` would, once it has made as many steps as the job allows."""


class FindingWarning(UserWarning):
    """The category under which pytest reports a finding that does not change the outcome."""
