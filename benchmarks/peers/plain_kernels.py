"""Counts the kernels that XLA makes of `generate` and `score`, for whichever jaxkv is installed."""

import json
import re
import sys

import jax
import numpy as np

import jaxkv

model = jaxkv.models.load(json.loads(sys.argv[1])["model"], progress=False)
cache = jaxkv.init(model.cache_config(256, 16, 256))
prompts, lengths = np.zeros((16, 64), np.int32), np.full(16, 64, np.int32)
calls = {
    "generate": lambda model, cache, x, lengths: jaxkv.generate(model, cache, x, lengths, 32),
    "score": lambda model, cache, x, lengths: jaxkv.score(model, cache, x, lengths, lengths // 2),
}


def kernels(call):
    program = jax.jit(call, donate_argnums=1).lower(model, cache, prompts, lengths).compile()
    bodies = re.findall(r"^(?!%fused|%wrapped)\S.*\{\n((?:  .*\n)*)\}", program.as_text(), re.M)
    return len(re.findall(r" (fusion|custom-call|dot|copy|sort|scatter)\(", "".join(bodies)))


print(json.dumps({name: kernels(call) for name, call in calls.items()}))
