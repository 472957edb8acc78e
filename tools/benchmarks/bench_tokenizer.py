#!/usr/bin/env python3
"""Checks that `kiln tokenize` produces tiktoken's GPT-2 token IDs, and compares their single-core throughput.

Requires tiktoken, huggingface_hub and GNU time. Each FILE is UTF-8 text, and should be several MB for a meaningful
timing; seeded random texts are added. Times are CPU seconds, best of three, excluding vocabulary loading. kiln's time
includes reading the text and writing the shard. With --scaling, reports only kiln's time and peak memory, on each FILE
repeated to 0.1 and 1 GB and on edge-case inputs of 10 and 100 MB.
"""

import argparse
import functools
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from array import array
from pathlib import Path

import tiktoken
from huggingface_hub import hf_hub_download
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str

KILN_PATH = Path(__file__).parents[2] / "build/kiln"
HEADER_BYTES = 1024
REPEAT_COUNT = 3
MEGABYTE = 10**6


@functools.cache
def download_gpt2_file(name: str) -> str:
    return str(hf_hub_download("openai-community/gpt2", name))


def load_tiktoken_encoding() -> tiktoken.Encoding:
    ranks = data_gym_to_mergeable_bpe_ranks(download_gpt2_file("merges.txt"), download_gpt2_file("vocab.json"))
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


def make_random_texts() -> dict[str, str]:
    rng = random.Random(1)
    code_points = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    separators = [*" \t\n\r\x0b\x1c\x85\xa0\u180e\u2028\u3000'a1.", "  ", "'s", "'ll", "'S", "<|endoftext|>"]
    return {
        # The apostrophe joins only a character of class "other", so a misclassified character changes the IDs.
        "every code point": "".join(f"{character}'s" for character in code_points),
        "random Unicode": "".join(rng.choice(rng.choice([code_points, separators])) for _ in range(2 * MEGABYTE)),
        "long runs": "".join(rng.choice(separators) * rng.randrange(3000) for _ in range(3000)),
    }


def run_kiln(text_path: Path, shard_path: Path, thread_count: int = 1) -> tuple[float, float]:
    """Tokenizes `text_path` into `shard_path`. Returns the CPU time in seconds and the peak memory in MB."""
    # GNU time forks kiln from a small process. A direct child would inherit this process's peak memory.
    command = ["time", "-f", "%M", str(KILN_PATH), "tokenize", str(text_path), "--data-format", "text"]
    command += ["--tokenizer", download_gpt2_file("tokenizer.json"), "--out", str(shard_path)]
    environment = {**os.environ, "OMP_NUM_THREADS": str(thread_count)}
    usage_before = resource.getrusage(resource.RUSAGE_CHILDREN)
    process = subprocess.run(command, env=environment, capture_output=True, check=True)
    usage_after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = usage_after.ru_utime + usage_after.ru_stime - usage_before.ru_utime - usage_before.ru_stime
    return seconds, int(process.stderr.split()[-1]) * 1024 / MEGABYTE


def compare_with_tiktoken(texts: dict[str, str], directory: Path) -> bool:
    encoding = load_tiktoken_encoding()
    path, shard_path = directory / "text", directory / "shard.bin"
    path.write_bytes(b"")
    startup_seconds = min(run_kiln(path, shard_path)[0] for _ in range(REPEAT_COUNT))
    print(f"tiktoken {tiktoken.__version__}; kiln startup time {startup_seconds:.3f} s")
    print(f"{'text':24} {'MB':>6} {'kiln MB/s':>10} {'tiktoken':>9} {'ratio':>6}  IDs")
    all_equal = True
    for name, text in texts.items():
        size = path.write_bytes(text.encode()) / MEGABYTE
        kiln_seconds, tiktoken_seconds = [], []
        for _ in range(REPEAT_COUNT):
            kiln_seconds.append(run_kiln(path, shard_path)[0] - startup_seconds)
            start = time.process_time()
            ids = encoding.encode_ordinary(text)
            tiktoken_seconds.append(time.process_time() - start)
        ids_equal = shard_path.read_bytes()[HEADER_BYTES:] == array("H", ids).tobytes()
        all_equal &= ids_equal
        kiln_best, tiktoken_best = min(kiln_seconds), min(tiktoken_seconds)
        throughputs = f"{size / kiln_best:10.1f} {size / tiktoken_best:9.1f} {tiktoken_best / kiln_best:6.1f}"
        print(f"{name:24} {size:6.1f} {throughputs}  {'equal' if ids_equal else 'DIFFERENT'}", flush=True)
    return all_equal


def measure_scaling(texts: dict[str, str], directory: Path) -> None:
    rng = random.Random(1)
    letters = bytes(ord("a") + byte % 26 for byte in range(256))
    blocks = {name: text.encode() for name, text in texts.items()} | {
        "one letter": b"a" * MEGABYTE,
        "spaces": b" " * MEGABYTE,
        "one random word": rng.randbytes(MEGABYTE).translate(letters),
        "random bytes": rng.randbytes(MEGABYTE),
    }
    path = directory / "text"
    for name, block in blocks.items():
        max_size = (1000 if name in texts else 100) * MEGABYTE
        for size in (max_size // 10, max_size):
            with path.open("wb") as file:
                for offset in range(0, size, len(block)):
                    file.write(block[: size - offset])
            seconds, peak_megabytes = run_kiln(path, directory / "shard.bin", os.cpu_count() or 1)
            print(
                f"{name:24} {size // MEGABYTE:5} MB {seconds:7.2f} CPU s {peak_megabytes:5.0f} MB peak memory",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", metavar="FILE", nargs="*", type=Path, help="UTF-8 text file")
    parser.add_argument("--scaling", action="store_true", help="measure kiln's time and memory on large inputs")
    args = parser.parse_args()
    texts = {path.name: path.read_bytes().decode("utf-8-sig") for path in args.files}
    with tempfile.TemporaryDirectory() as directory:
        if args.scaling:
            measure_scaling(texts, Path(directory))
        elif not compare_with_tiktoken(texts | make_random_texts(), Path(directory)):
            sys.exit("kiln's token IDs differ from tiktoken's")


if __name__ == "__main__":
    main()
