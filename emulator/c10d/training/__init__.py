"""Reading from a rank which optimizer step, module and parameter its calls belong to."""
