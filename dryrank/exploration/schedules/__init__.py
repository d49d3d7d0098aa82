"""Drawing, enumerating and shrinking the schedules of one program."""
