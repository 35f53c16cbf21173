"""Text in, text out. Private but for `jaxkv.LLM`."""
