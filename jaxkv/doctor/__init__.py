"""Checks the results and the speed of the cache on whatever device is there, for `jaxkv doctor`."""
