#!/usr/bin/env python3
"""Writes the benchmark corpus: the llm.c shards train.bin and val.bin, from this interpreter's site-packages sources.

It is a large real-world corpus that needs no download except GPT-2's tokenizer. Its content depends on the installed
packages, so losses are comparable only within one Python installation.
"""

import argparse
import hashlib
import site
from pathlib import Path

import numpy as np
from bench_tokenizer import load_tiktoken_encoding

END_OF_TEXT = 50256


def write_shard(path: Path, documents: list[list[int]]) -> None:
    tokens = np.concatenate([np.array([END_OF_TEXT, *document], "<u2") for document in documents])
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(tokens)
    path.write_bytes(header.tobytes() + tokens.tobytes())
    print(f"{path}: {len(tokens):,} tokens, sha256 {hashlib.sha256(tokens.tobytes()).hexdigest()[:12]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="output directory")
    output_directory = parser.parse_args().out
    output_directory.mkdir(parents=True, exist_ok=True)

    sources = {path.read_bytes() for path in Path(site.getsitepackages()[0]).rglob("*.py") if path.is_file()}
    shuffled = sorted((s for s in sources if 500 < len(s) < 200_000), key=lambda s: hashlib.sha256(s).digest())
    documents = load_tiktoken_encoding().encode_ordinary_batch([source.decode(errors="replace") for source in shuffled])
    validation_count = len(documents) // 50
    write_shard(output_directory / "val.bin", documents[:validation_count])
    write_shard(output_directory / "train.bin", documents[validation_count:])


if __name__ == "__main__":
    main()
