"""From logits to tokens. Nothing here knows of queues or caches."""
