#!/usr/bin/env python3
"""Loads a model directory with `transformers`, and prints its loss on a text and any unmatched weights as JSON.

The text must fit in the model's context window. The result is comparable with `kiln eval --json`.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def compute_mean_loss(model: torch.nn.Module, tokens: list[int]) -> float:
    """Returns the mean cross-entropy of `tokens[1:]`."""
    ids = torch.tensor(tokens)
    with torch.no_grad():
        logits = model(ids[None, :-1]).logits[0]
    return float(torch.nn.functional.cross_entropy(logits.double(), ids[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="model directory")
    parser.add_argument("text", type=Path, help="UTF-8 text file")
    args = parser.parse_args()
    model, loading_info = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, output_loading_info=True
    )
    tokens = AutoTokenizer.from_pretrained(args.model).encode(args.text.read_bytes().decode())
    unmatched_weights = [
        str(key) for kind in ("missing_keys", "unexpected_keys", "mismatched_keys") for key in loading_info[kind]
    ]
    print(
        json.dumps(
            {
                "loss": compute_mean_loss(model, tokens),
                "tokens": len(tokens) - 1,
                "unmatched_weights": unmatched_weights,
            }
        )
    )


if __name__ == "__main__":
    main()
