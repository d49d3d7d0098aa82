"""The faults that can be injected, and their triggers. Emulated and real ranks share these."""
