"""The public functions: they check their arguments, then join the books and the pages."""
