"""The backend in plain JAX, which serves every platform and every call."""
