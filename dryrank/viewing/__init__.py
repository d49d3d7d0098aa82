"""A result as a page, a Perfetto trace or text. All three are made from its JSON form."""
