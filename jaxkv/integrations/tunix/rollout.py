"""The `BaseRollout` that Tunix builds and calls."""

import functools
import itertools
import threading
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.generate.utils import left_pad_prompt_tokens, resolve_prompt_tokens
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jaxkv import CacheConfig
from jaxkv.checks import parse_bytes, whole_number
from jaxkv.engine.thread import Engine, Worker
from jaxkv.identity.flat import FlatModel
from jaxkv.integrations.tunix.renaming import Weights
from jaxkv.integrations.tunix.requests import check_config, check_prompts, make_handle, output_of
from jaxkv.integrations.tunix.sizing import HEAD_AXIS, REPLICA_AXIS, Sizer, arrange
from jaxkv.integrations.tunix.weights import Conversion, converted, moved, weights_of
from jaxkv.llm.speculation import Speculate, choose_drafter
from jaxkv.models import Decoder
from jaxkv.placement import device_of
from jaxkv.replicas import Replicas


class _Loaded(NamedTuple):
    model: Decoder
    engine: Engine


class Rollout(BaseRollout):
    """Samples from a Llama, Qwen or Gemma actor of Tunix, with a paged cache.

    Name it as a `ClusterConfig`'s `rollout_engine`, or a `functools.partial` of it with options.
    Threads may call `generate` at the same time, and their samples then share one batch.

    The actor may have Qwix's LoRA, also on quantised weights. It is merged into the rollout's copy.
    The model is compiled at the first call, and again when a larger batch or `kv_cache_size` needs
    a larger pool. Of a `RolloutConfig`, it reads only these:

      temperature, top_k, top_p: As in Tunix's sampler. `top_p=None` or `temperature=0` is greedy.
      seed: Makes a run repeatable, if its calls come in the same order. Unlike in Tunix's sampler,
        each call draws new numbers.
      max_tokens_to_generate, eos_tokens: End a sample.
      max_prompt_length: The width of the left-padded prompts that are returned. A longer prompt
        widens them.
      kv_cache_size: The most tokens of a prompt and its sample. One that could pass it is refused.
      return_logprobs: They are taken after the temperature and before the cuts, as the trainer's.
      data_type: Of the rollout's weights, K and V. By default what the actor multiplies in.
        bfloat16 rounds an adapter's smallest changes away.
      tensor_parallel_size, data_parallel_size: Arrange the devices. By default weights and KV heads
        are split along the mesh's `tp`, and its other axes are replicas.
      beam_size, return_logits, num_logprobs, expert_parallel_size, partial_rollout: Refused, unless
        left as they are.

    Args:
      rollout_actor, tokenizer, mesh, rollout_config: What Tunix passes.
      max_seqs: The most samples that a replica runs at once. More wait their turn.
      memory: The most bytes of K and V on a replica, or a size such as "4GiB". By default, each
        sample that runs has room for `kv_cache_size` tokens. Groups share their prompts, so much
        less will do. Recurrent states, three for each sample that runs, come on top.
      speculate: As for `LLM`. What the drafter remembers outlives each update of the weights.

    Attributes:
      computed_tokens: How many tokens `generate` has put through the model so far.
    """

    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh | None = None,
        rollout_config: RolloutConfig,
        max_seqs: int = 256,
        memory: int | float | str | None = None,
        speculate: Speculate = "auto",
    ) -> None:
        check_config(rollout_config)
        self._actor = rollout_actor
        self._conversion = Conversion.of(rollout_actor, rollout_config.data_type)
        is_adapted = isinstance(tokenizer, TokenizerAdapter)
        self._tokenizer = tokenizer if is_adapted else TokenizerAdapter(tokenizer)
        if mesh is None or mesh.empty:
            mesh = Mesh([device_of(None)], "tp")
        # Tunix would adopt an attribute named `mesh` in place of its own mesh.
        self._given_mesh, self._mesh = mesh, arrange(mesh, rollout_config)
        layers, dtype = self._conversion.architecture.layers, self._conversion.dtype
        smallest = CacheConfig(layers, 1, 1, rollout_config.kv_cache_size, dtype=dtype)
        self._replicas = Replicas.of(self._mesh, HEAD_AXIS, REPLICA_AXIS)
        self._sizer = Sizer(
            smallest,
            self._replicas.placement,
            whole_number("max_seqs", max_seqs),
            None if memory is None else parse_bytes(memory),
        )
        self._calls = itertools.count()
        self._speculate, self._drafter = speculate, None
        self.computed_tokens = 0
        self._lock = threading.RLock()  # Other threads may sync the weights, or generate.
        self._loaded: _Loaded | None = None
        self._offloaded: Decoder | None = None
        self._load(weights_of(rollout_actor))

    def generate(
        self,
        prompts: list[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Any = None,
    ) -> RolloutOutput:
        """One sample for each prompt, without its stop token. Equal prompts are computed once.

        The pad tokens in a text are left out, as Tunix hides them. Token ids run as they are.
        """
        config, (model, engine) = rollout_config, self._ensure_loaded()
        check_config(config)
        self._sizer.check(config.kv_cache_size)
        given = resolve_prompt_tokens(prompts, prompt_token_ids, self._encode)
        rows = given if prompts is None else [row[row != self.pad_id()] for row in given]
        check_prompts(rows, config, model.config.vocab_size)
        room = config.kv_cache_size - config.max_tokens_to_generate
        padded, lengths, _ = left_pad_prompt_tokens(
            given, config.max_prompt_length, self.pad_id(), max_allowed_length=room
        )

        handle, samples = make_handle(rows, config, self.eos_id(), next(self._calls))
        engine.add(handle, functools.partial(self._sizer.grow, handle, config.kv_cache_size))
        try:
            while not handle.is_over:
                handle.wait()
        finally:
            engine.worker.cancel(handle)
        if handle.error is not None:
            raise handle.error
        with self._lock:
            self.computed_tokens += handle.usage.computed_tokens
        tokens, logprobs = map(list, zip(*map(output_of, samples), strict=True))
        return RolloutOutput(
            text=[self._tokenizer.decode(each.tolist()) for each in tokens],
            logits=None,
            tokens=tokens,
            left_padded_prompt_tokens=padded,
            logprobs=logprobs if config.return_logprobs else None,
            prompt_lengths=lengths,
        )

    def get_per_token_logps(
        self, prompt_tokens: ArrayLike, completion_tokens: ArrayLike
    ) -> jax.Array:
        """`float32[B, T]` for `completion_tokens[B, T]`, at temperature 1. Pads are not seen."""
        prompts, completions = np.asarray(prompt_tokens), np.asarray(completion_tokens)
        tokens = np.hstack([prompts, completions])
        is_real = tokens != self.pad_id()
        pads_last = np.take_along_axis(tokens, np.argsort(~is_real, axis=1, stable=True), axis=1)
        previous = (is_real.cumsum(axis=1) - is_real - 1)[:, prompts.shape[1] :].clip(min=0)
        with jax.set_mesh(self._mesh):
            logprobs = _logprobs(self._ensure_loaded().model, pads_last, previous, completions)
        return jnp.asarray(jax.device_get(logprobs))  # Off our mesh, which is not the caller's.

    def update_params(self, params: Any, filter_types: tuple[Any, ...] | None = None) -> None:
        """Takes new weights. Those that `params` lacks, such as LoRA's base, are the actor's.

        Calls that are under way finish with the old ones.
        """
        if jax.tree.leaves(params):  # With `offload_to_cpu`, Tunix also hands back `model()`.
            self._load(weights_of(self._actor, params))

    def release_for_training(self, free_weights: bool = True, src_state: Any = None) -> None:
        """Frees the pool, and frees the weights or moves them to the host's memory."""
        with self._lock:
            if free_weights:
                self._offloaded = None
            elif self._loaded is not None:
                self._offloaded = _in_memory("pinned_host", self._loaded.model)
            self._drop_engine()

    def close(self) -> None:
        self.release_for_training()

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """None tells Tunix that the weights are not the actor's own, so that it syncs them."""

    def _load(self, weights: Weights) -> _Loaded:
        with self._lock:
            self._drop_engine()  # Two copies are never held at once.
            self._offloaded = None
            with jax.set_mesh(self._mesh):
                model = converted(self._conversion, self._mesh, moved(weights, self._given_mesh))
            return self._serve(jax.block_until_ready(model))

    def _serve(self, model: Decoder) -> _Loaded:
        """Each set of weights has an engine and pools of its own, which are freed with it."""
        config, replicas = self._sizer.config, self._replicas
        drafter = choose_drafter(self._speculate, model, replicas.placement.platform)
        engine = Engine(FlatModel.of(model), config, replicas, identifies=False, drafter=drafter)
        remembered, self._drafter = self._drafter, None
        if remembered is not None:
            engine.call("drafter", lambda worker: worker.use_drafter(remembered))
        self._loaded, self._offloaded = _Loaded(model, engine), None
        return self._loaded

    def _drop_engine(self) -> None:
        """Keeps only its drafter, so that an epoch drafts from the last."""
        if self._loaded is not None and self._loaded.engine.speculates:
            self._drafter = self._loaded.engine.call("drafter", Worker.read_drafter)
        self._loaded = None

    def _ensure_loaded(self) -> _Loaded:
        """Brings offloaded weights back. If they were freed, it takes the actor's."""
        with self._lock:
            if self._offloaded is not None:
                return self._serve(_in_memory("device", self._offloaded))
            return self._loaded or self._load(weights_of(self._actor))

    def _encode(self, text: str) -> list[int]:
        bos = self._tokenizer.bos_id()
        return self._tokenizer.dedup_bos_ids([bos] * bool(bos) + self._tokenizer.encode(text))


@jax.jit
def _logprobs(model: Decoder, tokens: jax.Array, places: jax.Array, targets: jax.Array) -> Any:
    """The logprob of each of `targets[B, T]`, as the token after that place in `tokens`."""
    logits = jnp.take_along_axis(model.forward(tokens), places[..., None], axis=1)
    return jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], axis=2)[..., 0]


def _in_memory(kind: str, tree: Any) -> Any:
    """`tree` on the same devices, in their own memory or in their host's."""
    return jax.device_put(tree, jax.tree.map(lambda x: x.sharding.with_memory_kind(kind), tree))
