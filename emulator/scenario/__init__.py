"""Reading and checking a scenario: world, program, faults and expectations."""
