#!/usr/bin/env python3
"""The baselines for end-to-end commands: the equivalent of each kiln command in transformers, tokenizers or tiktoken.

Prints one JSON line with the job's duration in seconds, excluding Python startup and imports.
Models run in bf16 on a GPU and in fp32 on the CPU.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from bench_barrier import wait_at_barrier
from bench_tokenizer import HEADER_BYTES, load_tiktoken_encoding
from tokenizers import ByteLevelBPETokenizer
from torch_gpt2 import MODEL_SIZES
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel
from transformers.utils import logging


def load_model(args: argparse.Namespace) -> GPT2LMHeadModel:
    dtype = torch.bfloat16 if args.device == "cuda" else torch.float32
    return GPT2LMHeadModel.from_pretrained(args.model, dtype=dtype, device_map=args.device)


def fsync_files(directory: Path) -> None:
    """Flushes the files in `directory` to disk, as kiln does before it exits."""
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def create_model(args: argparse.Namespace, device: str) -> GPT2LMHeadModel:
    num_layers, num_heads, hidden_size = MODEL_SIZES[args.model]
    with torch.device(device):
        return GPT2LMHeadModel(GPT2Config(n_layer=num_layers, n_head=num_heads, n_embd=hidden_size))


def compute_sequence_loss(model: GPT2LMHeadModel, device: str) -> torch.Tensor:
    input_ids = torch.arange(64, device=device)[None]
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss: torch.Tensor = model(input_ids, labels=input_ids).loss
    return loss


def run_train(args: argparse.Namespace) -> None:
    """Trains one step on one short sequence, so that startup and saving dominate the time."""
    model = create_model(args, args.device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    compute_sequence_loss(model, args.device).backward()
    optimizer.step()
    model.save_pretrained(args.out)
    if args.checkpoint:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, args.out / "checkpoint.pt")
    fsync_files(args.out)


def run_resume(args: argparse.Namespace) -> None:
    """Loads the checkpoint, evaluates and saves the model, as kiln does when it resumes a completed run."""
    state = torch.load(args.out / "checkpoint.pt", map_location=args.device)
    model = create_model(args, "meta")
    model.load_state_dict(state["model"], assign=True)
    model.tie_weights()
    torch.optim.AdamW(model.parameters(), fused=True).load_state_dict(state["optimizer"])
    with torch.no_grad():
        print(float(compute_sequence_loss(model, args.device)))
    model.save_pretrained(args.out)
    fsync_files(args.out)


@torch.inference_mode()
def run_multiple_choice(args: argparse.Namespace) -> None:
    """Computes the loss of each ending given its context, in batches of sequences sorted by length."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    model, tokenizer = load_model(args), AutoTokenizer.from_pretrained(args.model)
    questions = [json.loads(line) for line in args.data.read_text().splitlines()[: args.questions]]
    contexts = tokenizer([question["ctx"] for question in questions]).input_ids
    endings = tokenizer([" " + ending for question in questions for ending in question["endings"]]).input_ids
    order = sorted(range(len(endings)), key=lambda i: len(contexts[i // 4]) + len(endings[i]))
    losses = torch.zeros(len(endings), device=args.device)
    for batch in torch.tensor(order).split(256 if args.device == "cuda" else 8):
        sequences = [(contexts[i // 4], endings[i]) for i in batch.tolist()]
        seq_len = sum(map(len, sequences[-1]))
        tokens = torch.tensor([(a + b + [0] * seq_len)[:seq_len] for a, b in sequences], device=args.device)
        targets = torch.tensor(
            [([-100] * len(a) + b + [-100] * seq_len)[1:seq_len] for a, b in sequences], device=args.device
        )
        logits = model(tokens[:, :-1], use_cache=False).logits
        token_losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        losses[batch] = token_losses.view_as(targets).float().sum(1) / (targets >= 0).sum(1)
    labels = torch.tensor([question["label"] for question in questions])
    print(float((losses.view(-1, 4).argmin(1).cpu() == labels).float().mean()))


@torch.inference_mode()
def run_eval(args: argparse.Namespace) -> None:
    model = load_model(args)
    ids = np.fromfile(args.data, np.uint16, args.tokens + 1, offset=HEADER_BYTES)
    tokens = torch.from_numpy(ids.astype(np.int64)).to(args.device)
    inputs, targets = (shifted.view(-1, model.config.n_positions) for shifted in (tokens[:-1], tokens[1:]))
    batch_size = 32 if args.device == "cuda" else 1
    total_loss = torch.zeros((), device=args.device)
    for batch, batch_targets in zip(inputs.split(batch_size), targets.split(batch_size), strict=True):
        logits = model(batch, use_cache=False).logits
        total_loss += torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch_targets.flatten(), reduction="sum")
    print(float(total_loss) / args.tokens)


def run_generate(args: argparse.Namespace) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would build a new plan for every sequence length
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer(args.prompt, return_tensors="pt").to(args.device)
    length_options = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens}
    sampling_options = {"do_sample": True, "temperature": 0.8, "top_k": 0, "num_return_sequences": args.samples}
    ids = load_model(args).generate(**prompt, **length_options, **sampling_options, pad_token_id=0)
    print(ascii(tokenizer.batch_decode(ids)))


def run_convert(args: argparse.Namespace) -> None:
    GPT2LMHeadModel.from_pretrained(args.model, dtype=torch.bfloat16).save_pretrained(args.out)
    fsync_files(args.out)


def run_tokenize(args: argparse.Namespace) -> None:
    args.out.mkdir()
    if args.vocab_size:
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train([str(args.data)], vocab_size=args.vocab_size, show_progress=False)
        tokenizer.save(str(args.out / "tokenizer.json"))
        return
    encoding = load_tiktoken_encoding()
    text = args.data.read_text()
    chunk_size = 1 << 18
    chunks = [text[start : start + chunk_size] for start in range(0, len(text), chunk_size)]
    with (args.out / "tokens.bin").open("wb") as file:
        for ids in encoding.encode_ordinary_batch(chunks, num_threads=os.cpu_count() or 1):
            np.array(ids, np.uint16).tofile(file)
    fsync_files(args.out)


def run_decode(args: argparse.Namespace) -> None:
    ids = np.fromfile(args.data, np.uint16, offset=HEADER_BYTES)
    sys.stdout.buffer.write(load_tiktoken_encoding().decode_bytes(ids.tolist()) + b"\n")


def warm_up_libraries(args: argparse.Namespace) -> None:
    """Triggers the libraries' lazy imports and the Hub downloads, so that they are not timed."""
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8))
    model.generate(torch.ones(1, 1, dtype=torch.long), max_new_tokens=1, pad_token_id=0)
    torch.optim.AdamW(model.parameters()).step()
    if args.job in ("tokenize", "decode"):
        load_tiktoken_encoding()


def main() -> None:
    jobs = {
        "train": run_train,
        "resume": run_resume,
        "choose": run_multiple_choice,
        "generate": run_generate,
        "convert": run_convert,
        "tokenize": run_tokenize,
        "decode": run_decode,
        "eval": run_eval,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--model", help=f"model directory; for train and resume, one of {', '.join(MODEL_SIZES)}")
    parser.add_argument("--data", type=Path, help="token shard, multiple-choice file or text file")
    parser.add_argument("--out", type=Path, help="output directory")
    parser.add_argument("--prompt")
    parser.add_argument("--tokens", type=int, help="number of tokens to evaluate or generate")
    parser.add_argument("--questions", type=int, help="number of questions to evaluate")
    parser.add_argument("--samples", type=int, default=1, help="number of sequences to generate")
    parser.add_argument("--vocab-size", type=int, help="train a tokenizer with this vocabulary size")
    parser.add_argument("--checkpoint", action="store_true", help="also save the optimizer state")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    args = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    warm_up_libraries(args)
    wait_at_barrier()
    start_time = time.perf_counter()
    jobs[args.job](args)
    print(json.dumps({"seconds": round(time.perf_counter() - start_time, 3)}), flush=True)


if __name__ == "__main__":
    main()
