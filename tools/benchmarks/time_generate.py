#!/usr/bin/env python3
"""Measures the time to first token and the throughput of `kiln generate` from its output stream. Prints one JSON line.

Example: tools/benchmarks/time_generate.py build/kiln generate --model gpt2 --top-p 0.9
"""

import argparse
import json
import statistics
import subprocess
import time


def measure_arrival_times(command: list[str]) -> list[float]:
    """Runs `command` and returns the arrival time of each chunk of its output, in seconds since its start."""
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        stream = process.stdout
        assert stream is not None
        chunks = [(chunk, time.perf_counter() - start_time) for chunk in iter(lambda: stream.read(1 << 16), b"")]
    if process.returncode != 0:
        raise SystemExit(process.returncode)
    if chunks[-1][0] == b"\n":  # the final newline is printed only after the device is released
        chunks.pop()
    return [seconds for _, seconds in chunks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256, help="number of new tokens")
    parser.add_argument("--runs", type=int, default=3, help="number of runs; the median is reported")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the `kiln generate` command line")
    args = parser.parse_args()
    runs = [
        measure_arrival_times([*args.command, f"--tokens={args.tokens}", "--ignore-end-of-text"])
        for _ in range(args.runs)
    ]
    first_token_seconds = statistics.median(run[0] for run in runs)
    tokens_per_second = statistics.median((args.tokens - 1) / (run[-1] - run[0]) for run in runs)
    print(json.dumps({"first_token_s": round(first_token_seconds, 3), "tokens_per_s": round(tokens_per_second, 1)}))


if __name__ == "__main__":
    main()
