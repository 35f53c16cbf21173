"""vLLM's KVCacheManager, driven as its scheduler drives it, with no engine and no GPU."""

import logging
import os

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
logging.getLogger("vllm.utils.import_utils").setLevel(logging.CRITICAL)

import torch  # noqa: E402
from vllm.sampling_params import SamplingParams  # noqa: E402
from vllm.utils.hashing import get_hash_fn_by_name  # noqa: E402
from vllm.v1 import kv_cache_interface as interface  # noqa: E402
from vllm.v1.core import kv_cache_utils  # noqa: E402
from vllm.v1.core.kv_cache_manager import KVCacheManager  # noqa: E402
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager  # noqa: E402
from vllm.v1.request import Request, RequestStatus  # noqa: E402

BLOCK_SIZE = 16
HASHES = ("xxhash", "xxhash_cbor", "sha256", "sha256_cbor")
_LONGEST = 1 << 20
_SAMPLING = SamplingParams(max_tokens=_LONGEST)


class Blocks:
    """One full-attention group on a pool of `num_blocks` usable blocks."""

    def __init__(self, num_blocks: int, hash_name: str) -> None:
        spec = interface.AttentionSpec(
            block_size=BLOCK_SIZE, num_kv_heads=1, head_size=1, dtype=torch.float32
        )
        group = interface.KVCacheGroup.from_layers({"0": FullAttentionManager.layer_config(spec)})
        self.manager = KVCacheManager(
            interface.KVCacheConfig(num_blocks + 1, [], [group]),  # vLLM reserves a null block.
            max_model_len=_LONGEST,
            scheduler_block_size=BLOCK_SIZE,
            hash_block_size=BLOCK_SIZE,
        )
        hash_function = get_hash_fn_by_name(hash_name)
        kv_cache_utils.init_none_hash(hash_function)
        self.hasher = kv_cache_utils.get_request_block_hasher(BLOCK_SIZE, hash_function)
        self.started = self.hit_tokens = 0

    def start(self, tokens: list[int]) -> Request:
        """Hashes a prompt, looks it up, and allocates the rest of it."""
        self.started += 1
        request = Request(str(self.started), tokens, _SAMPLING, None, block_hasher=self.hasher)
        self.manager.new_step_starts()
        blocks, hit, request.shared_prefix_boundary = self.manager.get_computed_blocks(request)
        if self.manager.allocate_slots(request, len(tokens) - hit, hit, blocks) is None:
            raise MemoryError(f"a prompt of {len(tokens)} tokens does not fit")
        request.status, request.num_computed_tokens = RequestStatus.RUNNING, len(tokens)
        self.hit_tokens += hit
        return request

    def decode(self, requests: list[Request], token: int) -> None:
        """Adds one token to each request, hashing and caching the blocks that fill."""
        self.manager.new_step_starts()
        for request in requests:
            request.append_output_token_ids(token)
            self.manager.allocate_slots(request, 1)
            request.num_computed_tokens += 1
