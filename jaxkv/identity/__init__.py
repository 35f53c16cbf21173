"""The caller's model: the form in which programs take it, and what the cache knows it by."""
