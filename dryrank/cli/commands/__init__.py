"""One module for each subcommand of `dryrank`, with a function `execute`."""
