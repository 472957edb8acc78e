#!/usr/bin/env python3
"""The baselines for generation: a PyTorch decoder with torch.compile and CUDA graphs, and transformers' `generate`.

Uses greedy decoding and random weights, in bf16 on a GPU and fp32 on the CPU. Prints one JSON line per run.
"""

import argparse
import json
import math
import time
from collections.abc import Callable

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor, nn
from torch_gpt2 import MODEL_SIZES, Block, Gpt2


def make_cuda_graph_decoder(args: argparse.Namespace) -> Callable[[], object]:
    num_layers, num_heads, hidden_size = MODEL_SIZES[args.size]
    model = Gpt2(num_layers, num_heads, hidden_size, vocab_size=50304, max_seq_len=1024, dropout_p=0).bfloat16()
    prefill_length = args.prompt_tokens - 1
    # SDPA would copy a mask whose length is not a multiple of 16.
    cache_length = math.ceil((prefill_length + args.tokens) / 16) * 16
    shape = (args.batch, num_heads, cache_length, hidden_size // num_heads)
    kv_caches = [[torch.zeros(shape, dtype=torch.bfloat16) for _ in "kv"] for _ in range(num_layers)]
    token, position = torch.zeros(args.batch, 1, dtype=torch.long), torch.zeros(1, dtype=torch.long)
    norms = [*(block.norm1 for block in model.blocks), model.norm]

    # Each compiled function ends with the next one's norm, so no fusion is lost and only one layer has to be compiled.
    @torch.compile
    def embed_token() -> tuple[Tensor, Tensor, Tensor]:
        x = model.token_embedding(token) + model.position_embedding(position)
        mask = torch.where(torch.arange(cache_length, device=x.device) <= position, 0, -math.inf)
        return x, norms[0](x), mask.bfloat16().view(1, 1, 1, -1)

    @torch.compile
    def run_layer(
        block: Block, norm: nn.Module, kv_cache: list[Tensor], x: Tensor, normed: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        keys, values = kv_cache
        q, k, v = (t.unflatten(-1, (num_heads, -1)).transpose(1, 2) for t in block.qkv(normed).chunk(3, -1))
        keys[:, :, position], values[:, :, position] = k, v
        x = x + block.out(F.scaled_dot_product_attention(q, keys, values, mask).transpose(1, 2).flatten(2))
        x = x + block.down(F.gelu(block.up(block.norm2(x)), approximate="tanh"))
        return x, norm(x)

    @torch.compile
    def select_next_token(normed: Tensor) -> None:
        token.copy_(F.linear(normed, model.token_embedding.weight).argmax(-1))
        position.add_(1)

    def run_decode_step() -> None:
        x, normed, mask = embed_token()
        for block, norm, kv_cache in zip(model.blocks, norms[1:], kv_caches, strict=True):
            x, normed = run_layer(block, norm, kv_cache, x, normed, mask)
        select_next_token(normed)

    run_decode_step()
    run_decode_step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_decode_step()

    def generate_tokens() -> None:
        position.fill_(prefill_length)  # skips the prefill, which is not timed
        for _ in range(args.tokens):
            graph.replay()

    return generate_tokens


def make_transformers_decoder(args: argparse.Namespace) -> Callable[[], object]:
    from transformers import GPT2Config, GPT2LMHeadModel

    num_layers, num_heads, hidden_size = MODEL_SIZES[args.size]
    model = GPT2LMHeadModel(GPT2Config(n_layer=num_layers, n_head=num_heads, n_embd=hidden_size)).eval()
    model.to(torch.bfloat16 if args.device == "cuda" else torch.float32)
    prompt = torch.ones(args.batch, args.prompt_tokens, dtype=torch.long)
    options = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens, "do_sample": False, "pad_token_id": 0}
    return lambda: model.generate(prompt, **options)


def measure_seconds(generate_tokens: Callable[[], object], device: str) -> float:
    start_time = time.perf_counter()
    generate_tokens()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="124m", choices=MODEL_SIZES)
    parser.add_argument("--batch", type=int, default=1, help="batch size in sequences")
    parser.add_argument("--tokens", type=int, default=256, help="number of new tokens per sequence")
    parser.add_argument("--prompt-tokens", type=int, default=1, help="prompt length in tokens")
    parser.add_argument(
        "--runs", type=int, default=3, help="number of runs after one warmup run; the fastest is reported"
    )
    parser.add_argument("--transformers", action="store_true", help="time transformers' generate instead")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu implies --transformers")
    args = parser.parse_args()
    args.transformers |= args.device == "cpu"
    torch.set_grad_enabled(False)
    torch._inductor.config.coordinate_descent_tuning = True
    with torch.device(args.device):
        generate_tokens = make_transformers_decoder(args) if args.transformers else make_cuda_graph_decoder(args)
        measure_seconds(generate_tokens, args.device)
        seconds = min(measure_seconds(generate_tokens, args.device) for _ in range(args.runs))
    print(json.dumps(vars(args) | {"tokens_per_s": round(args.batch * args.tokens / seconds, 1)}), flush=True)


if __name__ == "__main__":
    main()
