#!/usr/bin/env python3
"""Repeatedly kills and resumes a training run, and checks that it ends bitwise identical to an uninterrupted run."""

import argparse
import json
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

STEP_COUNT = 120
MODEL_CONFIG = {"vocab_size": 256, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2, "resid_pdrop": 0.1}
# Enables every feature that has state to restore on resume.
TRAIN_OPTIONS = (
    f"--model model.json --data text.txt --steps {STEP_COUNT} --batch 6 --micro-batch 4 --batch-warmup 30 "
    "--scale-lr sqrt --lr 0.01 --ema 0.9 --eval-every 3 --eval-tokens 64 --checkpoint-every 7 --keep-checkpoints 2 "
    "--tensorboard"
).split()
TIMING_KEYS = ("tokens_per_s", "elapsed_s")
TIMEOUT_SECONDS = 300


class TrainingRun:
    def __init__(self, kiln: Path, device: str, directory: Path) -> None:
        self.kiln, self.device, self.directory = kiln, device, directory
        self.log = directory.with_suffix(".log")

    def start_process(self) -> subprocess.Popen[bytes]:
        options = [] if (self.directory / "run.json").exists() else [*TRAIN_OPTIONS, "--device", self.device]
        with self.log.open("wb") as log:
            command = [str(self.kiln), "train", "--resume", "--out", self.directory.name, *options]
            return subprocess.Popen(command, cwd=self.directory.parent, stdout=log, stderr=log)

    def run_until(self, condition: Callable[[], bool], delay_seconds: float = 0) -> bool:
        """Kills the process `delay_seconds` after `condition` becomes true. Returns False if it exited first."""
        process = self.start_process()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while process.poll() is None and not condition() and time.monotonic() < deadline:
            time.sleep(0.0005)
        time.sleep(delay_seconds)
        process.kill()
        status, log = process.wait(), self.log.read_text()
        if status not in (0, -signal.SIGKILL) or "corrupt" in log or time.monotonic() > deadline:
            sys.exit(f"kiln failed or timed out:\n{log}")
        return status != 0

    def count_logged_steps(self) -> int:
        metrics = self.directory / "metrics.jsonl"
        return metrics.read_bytes().count(b"\n") if metrics.exists() else 0

    def find_partial_checkpoints(self) -> set[Path]:
        return set(self.directory.glob("checkpoints/.*.partial"))

    def read_outputs(self) -> dict[str, object]:
        def parse_without_timings(text: str) -> dict[str, object]:
            return {key: value for key, value in json.loads(text).items() if key not in TIMING_KEYS}

        final_checkpoint = self.directory / "checkpoints" / f"step-{STEP_COUNT}"
        return {
            "model": (self.directory / "model" / "model.safetensors").read_bytes(),
            "optimizer": (final_checkpoint / "optimizer.safetensors").read_bytes(),
            "state": parse_without_timings((final_checkpoint / "state.json").read_text()),
            "metrics": [
                parse_without_timings(line) for line in (self.directory / "metrics.jsonl").read_text().splitlines()
            ],
        }


def kill_once(run: TrainingRun, rng: random.Random, baseline_seconds: float) -> bool:
    trigger = rng.choice(("startup", "step", "step", "save", "save"))
    if trigger == "startup":
        return run.run_until(lambda: True, rng.uniform(0, baseline_seconds / 4))
    target_step = min(run.count_logged_steps() + rng.randint(1, 12), STEP_COUNT)
    if trigger == "step":
        return run.run_until(lambda: run.count_logged_steps() >= target_step, rng.uniform(0, 0.003))
    stale_checkpoints = run.find_partial_checkpoints()
    return run.run_until(
        lambda: run.count_logged_steps() >= target_step and bool(run.find_partial_checkpoints() - stale_checkpoints)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--kiln", type=Path, default=Path(__file__).parents[2] / "build" / "kiln", help="kiln executable"
    )
    parser.add_argument("--device", default="cpu", help="device to train on")
    parser.add_argument("--kills", type=int, default=200, help="total number of kills")
    parser.add_argument("--seed", type=int, default=1, help="random seed for the data and the kill times")
    args = parser.parse_args()
    rng = random.Random(args.seed)

    with tempfile.TemporaryDirectory() as temporary_path:
        work_directory = Path(temporary_path)
        (work_directory / "model.json").write_text(json.dumps(MODEL_CONFIG))
        (work_directory / "text.txt").write_text(
            " ".join(rng.choices(["kiln", "clay", "glaze", "fires", "the"], k=600))
        )
        baseline_run, interrupted_run = (
            TrainingRun(args.kiln.resolve(), args.device, work_directory / run_name)
            for run_name in ("baseline", "interrupted")
        )
        start_time = time.monotonic()
        baseline_run.run_until(lambda: False)
        baseline_seconds, expected = time.monotonic() - start_time, baseline_run.read_outputs()

        kill_count = mid_save_count = run_count = 0
        while kill_count < args.kills:
            stale_checkpoints = interrupted_run.find_partial_checkpoints()
            while kill_count < args.kills and kill_once(interrupted_run, rng, baseline_seconds):
                kill_count += 1
                mid_save_count += bool(interrupted_run.find_partial_checkpoints() - stale_checkpoints)
                stale_checkpoints = interrupted_run.find_partial_checkpoints()
            if kill_count == args.kills:
                interrupted_run.run_until(lambda: False)
            if mismatches := [
                output_name
                for output_name, value in interrupted_run.read_outputs().items()
                if value != expected[output_name]
            ]:
                sys.exit(
                    f"after {kill_count} kills, outputs differ from the uninterrupted run: {', '.join(mismatches)}"
                )
            run_count += 1
            shutil.rmtree(interrupted_run.directory)
    print(
        f"{kill_count} kills, {mid_save_count} of them during a checkpoint write, over {run_count} runs "
        f"on {args.device}: all bitwise identical to the uninterrupted run"
    )


if __name__ == "__main__":
    main()
