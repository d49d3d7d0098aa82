"""One module for each subcommand of `dryrank`."""
