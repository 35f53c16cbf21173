"""The public functions: they check their arguments, then join bookkeeping and storage."""
