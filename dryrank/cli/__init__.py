"""The `dryrank` command. main.py is its entry point."""

import sys

from dryrank.inputs.name_clash import name_clash

# Checked here, because no module of this package can be imported after a clash.
if _message := name_clash():
    print(f"dryrank: {_message}", file=sys.stderr)
    sys.exit(2)
