import sys

from dryrank.cli.main import main

sys.exit(main())
