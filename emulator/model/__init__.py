"""The data that all layers share: operations, jobs, faults and the trace."""
