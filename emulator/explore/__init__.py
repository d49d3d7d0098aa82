"""Many runs of one program: steering them, enumerating them, and shrinking one that fails."""
