"""The list of KV chunks that a step visits, made once for all its layers."""
