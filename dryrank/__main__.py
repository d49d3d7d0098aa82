import sys

from dryrank.cli import main

sys.exit(main())
