"""Real process groups. Internal: programs use the names that `dryrank` exports.

PYTEST_DONT_REWRITE
"""
