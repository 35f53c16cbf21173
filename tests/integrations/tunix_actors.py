"""Tiny models of Tunix's families, and a tokenizer for them."""

import jax
import numpy as np
import qwix
from flax import nnx
from tunix.models.gemma import model as gemma
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma4 import model as gemma4
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3p5 import model as qwen3_5

PAD, BOS, EOS, VOCAB = 0, 1, 2, 256
SIZES = {"embed_dim": 24, "hidden_dim": 40, "num_heads": 4, "head_dim": 8, "num_kv_heads": 2}
LLAMA = SIZES | {"num_layers": 2, "vocab_size": VOCAB, "rope_theta": 500, "norm_eps": 1e-2}
GEMMA = SIZES | {"num_layers": 2, "num_embed": VOCAB, "sliding_window_size": 5}
GEMMA2 = GEMMA | {
    "attention_types": (gemma.AttentionType.LOCAL_SLIDING, gemma.AttentionType.GLOBAL),
    "use_post_attn_norm": True,
    "use_post_ffw_norm": True,
    "attn_logits_soft_cap": 2.0,
    "final_logit_softcap": 3.0,
}
GEMMA1 = GEMMA | {
    "num_layers": 1,
    "num_kv_heads": 4,  # Then q, k and v are one weight.
    "attention_types": (gemma.AttentionType.GLOBAL,),
    "use_post_attn_norm": False,
    "use_post_ffw_norm": False,
    "final_logit_softcap": None,
}
GEMMA3 = GEMMA | {
    "num_layers": 6,  # The sixth is the first without a window.
    "local_base_frequency": 100,
    "global_base_frequency": 1000,
    "global_scale_factor": 8.0,
    "query_pre_attn_norm": (
        gemma3.QueryPreAttentionNormalisation.BY_ONE_OVER_SQRT_EMBED_DIM_DIV_NUM_HEADS
    ),
    "param_dtype": np.float32,
}
LOCAL, GLOBAL = gemma4.AttentionType.LOCAL_SLIDING, gemma4.AttentionType.GLOBAL
GEMMA4 = GEMMA | {"attention_pattern": (LOCAL, GLOBAL), "global_key_size": 16}
GEMMA4_SMALL = GEMMA4 | {  # As the E2B.
    "num_layers": 4,
    "frac_shared_layers": 0.5,
    "override_kv_shared_ffw_hidden": 56,
    "per_layer_input_dim": 4,
    "final_logit_softcap": 3.0,
}
GEMMA4_MOE = GEMMA4 | {"k_eq_v_global": True, "num_global_kv_heads": 1, "enable_moe": True}
GEMMA4_MOE |= {"num_experts": 4, "num_experts_per_tok": 2, "expert_dim": 6}
QWEN3_5 = LLAMA | {"full_attention_interval": 2, "partial_rotary_factor": 0.5}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_key_head_dim": 6, "dtype": np.float32}
QWEN3_5 |= {"linear_num_value_heads": 4, "linear_value_head_dim": 4, "param_dtype": np.float32}
FAMILIES = {
    "llama3": (llama3.Llama3, llama3.ModelConfig, LLAMA),
    "qwen2": (qwen2.Qwen2, qwen2.ModelConfig, LLAMA | {"use_tied_embedding": True}),
    "qwen3": (qwen3.Qwen3, qwen3.ModelConfig, LLAMA),
    "gemma": (gemma.Gemma, gemma.ModelConfig, GEMMA1),
    "gemma2": (gemma.Gemma, gemma.ModelConfig, GEMMA2),
    "gemma3": (gemma3.Gemma3, gemma3.ModelConfig, GEMMA3),
    "gemma4": (gemma4.Gemma4, gemma4.ModelConfig, GEMMA4_SMALL),
    "gemma4_moe": (gemma4.Gemma4, gemma4.ModelConfig, GEMMA4_MOE),
    "qwen3_5": (qwen3_5.Qwen3p5, qwen3_5.ModelConfig, QWEN3_5),
}
LORA = (
    qwix.LoraRule(module_path=".*mlp/up_proj", op_names=["einsum"], rank=2, alpha=100),  # Unused.
    qwix.LoraRule(module_path="layers/0/.*(proj|einsum)", rank=2, alpha=3),
    qwix.LoraRule(module_path=".*(proj|einsum|lm_head|in_proj_z|per_layer_.*)", rank=4, alpha=2),
)


class Letters:
    """A character for each token. "_" is the pad token."""

    characters = "_^$abcdefghijklmnopqrstuvwxyz " + "".join(map(chr, range(256, 482)))

    def encode(self, text):
        return [self.characters.index(character) for character in text]

    def decode(self, ids):
        return "".join(self.characters[id] for id in ids)

    def pad_id(self):
        return PAD

    def bos_id(self):
        return BOS

    def eos_id(self):
        return EOS


def make_actor(family, rules=(), **changes):
    """Every weight is random: Tunix starts norms, biases, MLPs and adapters at 0 or 1."""
    model, config, fields = FAMILIES[family]

    def make():
        actor = model(config(**fields | changes), rngs=nnx.Rngs(0))
        if not rules:
            return actor
        inputs, provider = actor.get_model_input(), qwix.LoraProvider(list(rules))
        return qwix.apply_lora_to_model(actor, provider, rngs=nnx.Rngs(0), **inputs)

    graph, state = nnx.split(nnx.eval_shape(make))
    random = np.random.default_rng(0)

    def like(weight):
        return jax.device_put(random.normal(0, 0.4, weight.shape).astype(weight.dtype))

    return nnx.merge(graph, jax.tree.map(like, state))


def make_quantized_actor(family, **how):
    """With LoRA on top of its quantised projections."""
    actor = make_actor(family)
    modules = ".*(proj|einsum)" if family == "gemma" else ".*mlp/.*"  # The others' einsums fail.
    rule = qwix.LoraRule(module_path=modules, rank=2, alpha=3, **how)
    inputs, provider = actor.get_model_input(), qwix.LoraProvider([rule])
    actor = qwix.apply_lora_to_model(actor, provider, rngs=nnx.Rngs(0), **inputs)
    nnx.update(actor, jax.tree.map(lambda factor: factor + 0.1, nnx.state(actor, nnx.LoRAParam)))
    return actor
