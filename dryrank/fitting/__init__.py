"""`dryrank fit`: from measured times to a machine's file."""
