#!/usr/bin/env python3
"""The PyTorch baseline for GPT-2 training throughput.

Uses bf16 autocast with fp32 weights, a padded vocabulary, cuDNN attention, fused AdamW, gradient clipping and
torch.compile. Prints one JSON line per run.
"""

import argparse
import json
import statistics
import time

# The timer starts before the imports, because they count toward the time to the first step.
# ruff: noqa: E402
START_TIME = time.perf_counter()

import torch
import torch.nn.functional as F
from bench_barrier import wait_at_barrier
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

MODEL_SIZES = {"124m": (12, 12, 768), "350m": (24, 16, 1024), "774m": (36, 20, 1280), "1558m": (48, 25, 1600)}
ATTENTION_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


class Block(nn.Module):
    def __init__(self, num_heads: int, hidden_size: int, dropout_p: float) -> None:
        super().__init__()
        self.num_heads, self.dropout_p = num_heads, dropout_p
        self.norm1, self.norm2 = nn.LayerNorm(hidden_size), nn.LayerNorm(hidden_size)
        self.qkv, self.out = nn.Linear(hidden_size, 3 * hidden_size), nn.Linear(hidden_size, hidden_size)
        self.up, self.down = nn.Linear(hidden_size, 4 * hidden_size), nn.Linear(4 * hidden_size, hidden_size)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (t.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for t in self.qkv(self.norm1(x)).chunk(3, -1))
        attention_output = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout_p, is_causal=True)
        x = x + F.dropout(self.out(attention_output.transpose(1, 2).flatten(2)), self.dropout_p)
        return x + F.dropout(self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh")), self.dropout_p)


class Gpt2(nn.Module):
    def __init__(
        self, num_layers: int, num_heads: int, hidden_size: int, vocab_size: int, max_seq_len: int, dropout_p: float
    ) -> None:
        super().__init__()
        self.dropout_p = dropout_p
        self.token_embedding, self.position_embedding = (
            nn.Embedding(vocab_size, hidden_size),
            nn.Embedding(max_seq_len, hidden_size),
        )
        self.blocks = nn.Sequential(*(Block(num_heads, hidden_size, dropout_p) for _ in range(num_layers)))
        self.norm = nn.LayerNorm(hidden_size)
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x = F.dropout(self.token_embedding(inputs) + self.position_embedding.weight[: inputs.shape[1]], self.dropout_p)
        x = self.norm(self.blocks(x))
        return F.cross_entropy(F.linear(x, self.token_embedding.weight).flatten(0, 1), targets.flatten())


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="124m", help=f"{', '.join(MODEL_SIZES)}, or NUM_LAYERS,NUM_HEADS,HIDDEN_SIZE")
    parser.add_argument("--batch", type=int, default=64, help="batch size in sequences")
    parser.add_argument("--seq", type=int, default=1024, help="sequence length")
    parser.add_argument("--vocab", type=int, default=50257, help="vocabulary size before padding")
    parser.add_argument("--dropout", type=float, default=0, help="dropout probability")
    parser.add_argument("--seconds", type=float, default=4, help="measurement duration in seconds, excluding warmup")
    parser.add_argument("--compile", default="default", choices=["off", "default", "reduce-overhead", "max-autotune"])
    parser.add_argument("--attention", default="cudnn", choices=ATTENTION_BACKENDS)
    parser.add_argument("--precision", default="bf16", choices=["bf16", "fp32"])
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu runs in fp32")
    parser.add_argument("--profile", action="store_true", help="also print the per-kernel times of one step")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    on_gpu = args.device == "cuda"
    num_layers, num_heads, hidden_size = MODEL_SIZES.get(args.size) or tuple(map(int, args.size.split(",")))
    with torch.device(args.device):
        model = Gpt2(
            num_layers,
            num_heads,
            hidden_size,
            vocab_size=-(-args.vocab // 128) * 128,
            max_seq_len=args.seq,
            dropout_p=args.dropout,
        )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, betas=(0.9, 0.95), fused=True)
    compute_loss = model if args.compile == "off" else torch.compile(model, mode=args.compile)

    def run_step() -> float:
        step_start = time.perf_counter()
        tokens = torch.randint(args.vocab, (args.batch, args.seq + 1), device=args.device)
        with torch.autocast(args.device, torch.bfloat16, enabled=on_gpu and args.precision == "bf16"):
            loss = compute_loss(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - step_start

    # On a GPU, EFFICIENT_ATTENTION is the only fused attention backend that supports fp32.
    gpu_attention = SDPBackend.EFFICIENT_ATTENTION if args.precision == "fp32" else ATTENTION_BACKENDS[args.attention]
    with sdpa_kernel(gpu_attention if on_gpu else SDPBackend.FLASH_ATTENTION):
        run_step()
        first_step_seconds = time.perf_counter() - START_TIME
        torch.cuda.empty_cache()
        wait_at_barrier()
        for _ in range(5 if on_gpu else 1):
            run_step()
        step_seconds = [run_step()]
        while sum(step_seconds) < args.seconds:
            step_seconds.append(run_step())
        median_seconds = statistics.median(step_seconds)
        results = {
            "machine": torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} threads",
            "step_ms": round(median_seconds * 1e3, 3),
            "tokens_per_s": round(args.batch * args.seq / median_seconds),
            "first_step_s": round(first_step_seconds, 1),
            "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2) if on_gpu else None,
        }
        print(json.dumps(vars(args) | results), flush=True)
        if args.profile:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                run_step()
            for row in sorted(profile.key_averages(), key=lambda r: -r.device_time_total)[:32]:
                print(f"{row.device_time_total / 1e3:8.2f} ms {row.count:4d}x {row.key[:110]}")


if __name__ == "__main__":
    main()
