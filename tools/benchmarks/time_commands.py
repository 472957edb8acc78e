#!/usr/bin/env python3
"""Times kiln's commands and their baselines at a typical size and at about 10x that size, and prints a Markdown table.

Requires PyTorch, transformers, accelerate, tiktoken and 40 GB in the temporary directory.
A kiln command is timed from process start to exit, with a warm kernel cache. Its baseline is timed once, excluding
Python startup and imports. For training steps, both sides report their median step time.
Both read checkpoints from disk and all other inputs from the page cache.
"""

import argparse
import json
import os
import random
import re
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

from bench_barrier import BaselineProcess

PORTABLE_VARIANT_OPTIONS = "--variant flash_mma --variant cublaslt_unfused"
TEXT_MEGABYTES = {"typical": 3, "large": 30}
REPORT_STEP_COUNTS = (20_000, 200_000)
VERIFY_BATCH_SIZES = (4, 40)


@dataclass(frozen=True)
class Benchmark:
    name: str
    kiln_command: str
    baseline_command: str = ""  # empty if there is no equivalent
    is_resume: bool = False  # resumes from the previous benchmark's output
    cold_cache: bool = False  # runs with an empty kernel cache

    @property
    def is_step_benchmark(self) -> bool:
        return self.kiln_command.startswith("bench")


def make_step_benchmarks(device: str) -> Iterator[Benchmark]:
    """Yields training-step benchmarks at shapes that no kernel was tuned for."""
    if device == "cuda":
        shapes = [(3, 5, 320, 6, 200), (8, 14, 896, 5, 768), (8, 14, 896, 50, 768)]
        configurations = [
            ("bf16", "", ""),
            ("FP8, vs. bf16", "--precision fp8", ""),
            ("bf16 on the portable kernels", PORTABLE_VARIANT_OPTIONS, ""),
            ("fp32", "--precision fp32", "--precision fp32"),
        ]
    else:
        shapes = [(3, 5, 320, 1, 200), (3, 5, 320, 10, 200)]
        configurations = [("fp32", "", ""), ("fp32, vs. eager mode", "", "--compile off")]
    for label, options, baseline_options in configurations:
        for num_layers, num_heads, hidden_size, batch_size, seq_len in shapes:
            config_path = Path(f"{hidden_size}.json")
            config_path.write_text(json.dumps({"n_layer": num_layers, "n_head": num_heads, "n_embd": hidden_size}))
            batch_options = f"--batch {batch_size} --seq {seq_len} --seconds {1 if device == 'cuda' else 6}"
            mode = "reduce-overhead" if device == "cuda" and batch_size * seq_len < 4096 else "default"
            yield Benchmark(
                f"Training step in {label}: {num_layers} layers, hidden size {hidden_size}, {batch_size} x {seq_len}",
                f"bench train --model {config_path} {batch_options} {options}",
                f"--size {num_layers},{num_heads},{hidden_size} {batch_options} --compile {mode} {baseline_options}",
            )


def make_train_command(size: str, checkpoint_count: int = 0) -> str:
    return (
        f"train --model gpt2-{size} --data typical.bin --steps 1 --batch 1 --seq 64 "
        f"--eval-tokens 64 --keep-checkpoints {checkpoint_count} --out out"
    )


def make_checkpoint_benchmarks(device: str) -> Iterator[Benchmark]:
    for size in ("124m", "1558m") if device == "cuda" else ("124m",):
        baseline_command = f"train --model {size} --out out"
        yield Benchmark(
            f"Start gpt2-{size}, train one step and save",
            f"{make_train_command(size)} --tokenizer 124m",
            baseline_command,
        )
        name = f"Start gpt2-{size}, train one step and save with a checkpoint"
        yield Benchmark(name, f"{make_train_command(size, 1)} --tokenizer 124m", f"{baseline_command} --checkpoint")
        name = f"Resume gpt2-{size} from a checkpoint and save"
        yield Benchmark(name, "train --resume --out out", f"resume --model {size} --out out", is_resume=True)


def make_eval_benchmarks(device: str) -> Iterator[Benchmark]:
    typical_size = 1 << (19 if device == "cuda" else 10)
    for token_count in (typical_size, 10 * typical_size):
        command = f"eval --model 124m --data large.bin --tokens {token_count}"
        yield Benchmark(f"Evaluate gpt2-124m on {token_count:,} tokens", command, command)
    typical_size = 1000 if device == "cuda" else 4
    for questions in (typical_size, 10 * typical_size):
        options = f"--model 124m --data questions.jsonl --questions {questions}"
        yield Benchmark(f"Evaluate gpt2-124m on {questions:,} questions", f"eval {options}", f"choose {options}")


def make_generate_benchmarks(device: str) -> Iterator[Benchmark]:
    typical_size = 90 if device == "cuda" else 30
    workloads = [
        ("124m", 1, 1),
        (get_large_model_size(device), 1, 1),
        ("124m", 1, typical_size),
        ("124m", 1, 10 * typical_size),
    ]
    for size, sample_count, token_count in [*workloads, ("124m", 10, typical_size)]:
        command = f"generate --model {size} --prompt 'The kiln was' --tokens {token_count} --samples {sample_count}"
        yield Benchmark(
            f"Load gpt2-{size} and generate {sample_count} x {token_count}", f"{command} --ignore-end-of-text", command
        )


def make_convert_benchmarks(device: str) -> Iterator[Benchmark]:
    for size in ("124m", get_large_model_size(device)):
        yield Benchmark(
            f"Convert gpt2-{size} to bf16",
            f"convert {size} out/model.bin --precision bf16",
            f"convert --model {size} --out out",
        )


def make_tokenize_benchmarks() -> Iterator[Benchmark]:
    for name, size in TEXT_MEGABYTES.items():
        yield Benchmark(
            f"Tokenize {size} MB",
            f"tokenize {name}.txt --tokenizer 124m --out out/tokens.bin",
            f"tokenize --data {name}.txt --out out",
        )
    for name, size in TEXT_MEGABYTES.items():
        yield Benchmark(
            f"Decode {size} MB", f"tokenize {name}.bin --tokenizer 124m --decode", f"decode --data {name}.bin"
        )
    for name, size in TEXT_MEGABYTES.items():
        options = f"{name}.txt --vocab-size 8192 --out out"
        yield Benchmark(f"Train a tokenizer on {size} MB", f"tokenize {options}", f"tokenize --data {options}")


def make_utility_benchmarks() -> Iterator[Benchmark]:
    yield Benchmark("Show system information", "info")
    yield Benchmark("Export the kernels", "kernels export out")
    for size in ("124m", "1558m"):
        yield Benchmark(f"Plan gpt2-{size}", f"plan --model gpt2-{size}")
    for count in REPORT_STEP_COUNTS:
        yield Benchmark(f"Report on {count:,} steps", f"report run-{count} --out out/report.html")
    for batch_size in VERIFY_BATCH_SIZES:
        yield Benchmark(
            f"Verify gpt2-124m on {batch_size} x 64", f"verify state-{batch_size}.bin --model 124m --tolerance 1e6"
        )


def make_kernel_tool_benchmarks(device: str) -> Iterator[Benchmark]:
    yield Benchmark("List the kernels", "kernels list")
    yield Benchmark("Compile gpt2-124m's kernels with a cold cache", "kernels compile --arch sm_90", cold_cache=True)
    model, typical_size = ("gpt2-124m", 6) if device == "cuda" else ("tiny", 30)
    for verb, command in (
        ("Profile", "profile"),
        ("Check the norm kernels of", "kernels check norm"),
        ("Benchmark the ops of", "kernels bench"),
    ):
        for batch_size in (typical_size, 10 * typical_size):
            yield Benchmark(
                f"{verb} {model} at batch size {batch_size}", f"{command} --model {model} --batch {batch_size}"
            )
    if device == "cuda":
        yield Benchmark("Tune the LayerNorm kernel", "kernels tune norm_forward --kernels exported", cold_cache=True)
        yield Benchmark(
            "Run a standalone kernel", "kernels run exported/examples/hello.cu --grid 2 --block 3", cold_cache=True
        )


def get_large_model_size(device: str) -> str:
    return "1558m" if device == "cuda" else "774m"


def write_questions(words: list[str]) -> None:
    """Writes 10,000 random multiple-choice questions with about the same lengths as HellaSwag's."""
    rng = random.Random(1)

    def sample_passage(max_words: int) -> str:
        start_index = rng.randrange(len(words) - max_words)
        return " ".join(words[start_index : start_index + rng.randint(max_words // 4, max_words)])

    questions = (
        {"ctx": sample_passage(48), "endings": [sample_passage(32) for _ in range(4)], "label": 0}
        for _ in range(10_000)
    )
    Path("questions.jsonl").write_text("".join(json.dumps(question) + "\n" for question in questions))


def write_long_runs(template_run: Path) -> None:
    rng = random.Random(1)
    line = json.loads((template_run / "metrics.jsonl").read_text())
    del line["val_loss"]
    for count in REPORT_STEP_COUNTS:
        directory = Path(f"run-{count}")
        directory.mkdir()
        shutil.copy(template_run / "run.json", directory)
        lines = (line | {"step": step, "loss": 3 + rng.random()} for step in range(1, count + 1))
        (directory / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in lines))


def write_debug_states() -> None:
    """Writes llm.c debug states for gpt2-124m. Their values are constant, as they do not affect the timing."""
    vocab_size, parameter_count = 50_257, 124_439_808
    for batch_size in VERIFY_BATCH_SIZES:
        token_count = batch_size * 64
        with Path(f"state-{batch_size}.bin").open("wb") as file:
            file.write(struct.pack("<4i", 20240327, 1, batch_size, 64).ljust(1024 + 8 * token_count, b"\0"))
            file.write(struct.pack("<f", 1) * (token_count * vocab_size + 1 + parameter_count))


def prepare_disk(benchmark: Benchmark) -> None:
    """Deletes out/, or evicts it from the page cache before a resume, and loads the input models into the cache."""
    if not benchmark.is_resume:
        shutil.rmtree("out", ignore_errors=True)
    for path in Path("out").rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    for argument in shlex.split(benchmark.kiln_command):
        for path in Path(argument).glob("*.safetensors"):
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass
    os.sync()


class BenchmarkRunner:
    """Runs the benchmarks in the current working directory."""

    def __init__(self, kiln: Path, device: str) -> None:
        self.kiln, self.device = kiln, device

    def run_kiln(self, command: str, cold_cache: bool = False) -> tuple[float, bytes]:
        arguments = [str(self.kiln), *shlex.split(command)]
        if re.match("bench|train|eval|generate|plan|verify|profile|kernels (check|bench)", command):
            arguments += ["--json", f"--device={self.device}"]
        environment = {**os.environ, "KILN_CACHE_DIR": "out"} if cold_cache else None
        start_time = time.perf_counter()
        process = subprocess.run(arguments, capture_output=True, check=False, env=environment)
        if process.returncode != 0:
            sys.exit(f"{shlex.join(arguments)}\n{process.stderr.decode()}")
        return time.perf_counter() - start_time, process.stdout

    def make_inputs(self, text: str, tokenizer: Path | str) -> None:
        option = shlex.join(["--tokenizer", str(tokenizer)])
        for name, size in TEXT_MEGABYTES.items():
            if len(text) < size * 10**6:
                sys.exit(f"the text is shorter than {size} MB")
            Path(f"{name}.txt").write_text(text[: size * 10**6])
            self.run_kiln(f"tokenize {name}.txt {option} --out {name}.bin")
        for model in ("124m", get_large_model_size(self.device)):
            self.run_kiln(f"{make_train_command(model)} {option}")
            Path("out/model").rename(model)
            Path("out").rename(f"run-{model}")
        self.run_kiln("kernels export exported")
        write_debug_states()
        write_long_runs(Path("run-124m"))
        write_questions(re.findall(r"\b[A-Za-z]{1,12}\b", text[: 10**6]))

    def measure_kiln_seconds(self, benchmark: Benchmark) -> float:
        if benchmark.is_step_benchmark:
            return float(json.loads(self.run_kiln(benchmark.kiln_command)[1])["step_ms"]) / 1e3
        for _ in range(2):  # repeat a short run, whose time could include filling the kernel cache
            prepare_disk(benchmark)
            seconds = self.run_kiln(benchmark.kiln_command, benchmark.cold_cache)[0]
            if seconds > 8:
                break
        return seconds

    def print_comparison(self, benchmarks: list[Benchmark], baselines: dict[str, BaselineProcess]) -> None:
        baseline_results: dict[str, float] = {}
        for benchmark in benchmarks:  # run the baselines first, because they hold memory while waiting
            if benchmark.baseline_command and benchmark.baseline_command not in baseline_results:
                prepare_disk(benchmark)
                results = json.loads(baselines[benchmark.baseline_command].run_benchmark())
                baseline_results[benchmark.baseline_command] = (
                    results["step_ms"] / 1e3 if benchmark.is_step_benchmark else results["seconds"]
                )
        print("| Task | kiln | Baseline | Speedup |\n|---|---|---|---|")
        for benchmark in benchmarks:
            if not benchmark.baseline_command:
                print(f"| {benchmark.name} | {self.measure_kiln_seconds(benchmark):.2f} s | | |", flush=True)
                continue
            kiln_seconds, baseline_seconds = (
                self.measure_kiln_seconds(benchmark),
                baseline_results[benchmark.baseline_command],
            )
            times = (
                f"{1e3 * seconds:.4g} ms" if benchmark.is_step_benchmark else f"{seconds:.2f} s"
                for seconds in (kiln_seconds, baseline_seconds)
            )
            print(f"| {benchmark.name} | {' | '.join(times)} | {baseline_seconds / kiln_seconds:.2f} |", flush=True)


def filter_benchmarks(benchmarks: list[Benchmark], pattern: str) -> list[Benchmark]:
    selected_indices = {i for i, benchmark in enumerate(benchmarks) if re.search(pattern, benchmark.name)}
    # A benchmark that resumes also needs the one before it.
    return [
        benchmarks[i] for i in sorted(selected_indices | {i - 1 for i in selected_indices if benchmarks[i].is_resume})
    ]


def measure_import_seconds() -> float:
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, Path(__file__).with_name("torch_commands.py"), "-h"], capture_output=True, check=True
    )
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="at least 30 MB of non-repetitive UTF-8 text")
    parser.add_argument("--tokenizer", type=Path, help="directory with GPT-2's tokenizer, if the Hub is unreachable")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--kiln", type=Path, default=Path(__file__).parents[2] / "build/kiln")
    parser.add_argument("--only", metavar="REGEX", default="", help="run only the benchmarks whose names match")
    args = parser.parse_args()
    runner, text = BenchmarkRunner(args.kiln.resolve(), args.device), args.text.read_text()
    tokenizer = args.tokenizer.resolve() if args.tokenizer else "gpt2"
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        groups = [
            group(args.device)
            for group in (
                make_step_benchmarks,
                make_checkpoint_benchmarks,
                make_eval_benchmarks,
                make_generate_benchmarks,
                make_convert_benchmarks,
                make_kernel_tool_benchmarks,
            )
        ]
        benchmarks = filter_benchmarks(
            [
                benchmark
                for group in (*groups, make_tokenize_benchmarks(), make_utility_benchmarks())
                for benchmark in group
            ],
            args.only,
        )
        if not all(benchmark.is_step_benchmark for benchmark in benchmarks):
            runner.make_inputs(text, tokenizer)  # before the waiting baseline processes fill the memory
        scripts = {
            benchmark.baseline_command: "torch_gpt2.py" if benchmark.is_step_benchmark else "torch_commands.py"
            for benchmark in benchmarks
            if benchmark.baseline_command
        }
        baselines = {
            command: BaselineProcess(script, [*shlex.split(command), f"--device={args.device}"])
            for command, script in scripts.items()
        }
        for baseline in baselines.values():
            baseline.wait_until_ready()
        runner.print_comparison(benchmarks, baselines)
    print(f"\nEach baseline also takes {measure_import_seconds():.1f} s for Python startup and imports.")


if __name__ == "__main__":
    main()
