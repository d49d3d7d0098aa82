"""Reads and validates a scenario: its world, program, faults and expectations.

The models' class names, class docstrings and field docstrings are published in
docs/scenario.schema.json.
"""
