"""Runs clang-tidy on the kernels and on the translation units of build/, or on those that contain the given paths.

A unit that passed is skipped until its sources, headers, flags, the configuration or clang-tidy's version change.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kiln-lint"
MAX_CACHE_AGE_SECONDS = 30 * 24 * 3600


@dataclass
class TranslationUnit:
    sources: list[Path]
    flags: list[str]


def make_kernel_flags() -> list[str]:
    """Returns flags that make a kernel valid C++, with the sample values of the constants declared in abi/."""
    sample_values: dict[str, str] = {}
    for header in sorted(ROOT.glob("kernels_src/abi/*.h")):
        sample_values.update(re.findall(r'"(\w+)", +//.*\(e\.g\. (\w+)\)', header.read_text()))
    definitions = [f"-D{name}={value}" for name, value in sample_values.items()]
    return ["-x", "c++", "-std=c++20", "-Ikernels_src", "-include", "tools/lint_prelude.h", *definitions]


def list_translation_units() -> list[TranslationUnit]:
    units = []
    for entry in json.loads((ROOT / "build/compile_commands.json").read_text()):
        sources = [Path(entry["file"])]
        if sources[0].parent.name == "Unity":
            sources = [Path(path) for path in re.findall(r'#include "(.*)"', sources[0].read_text())]
        elif sources[0].is_relative_to(ROOT / "build"):
            continue
        arguments = shlex.split(entry["command"])
        flags = arguments[1 : arguments.index("-o")]
        if "-include" in flags:  # clang cannot read GCC's precompiled header
            del flags[flags.index("-include") : flags.index("-include") + 2]
        units.append(TranslationUnit(sources, flags))
    units.sort(key=lambda unit: -len(unit.sources))  # the slowest first
    kernel_flags = make_kernel_flags()
    return units + [TranslationUnit([path], kernel_flags) for path in sorted(ROOT.glob("kernels_src/**/*.cu"))]


@functools.cache
def hash_file(path: str) -> str:
    return hashlib.sha256((ROOT / path).read_bytes()).hexdigest()


def compute_cache_key(unit: TranslationUnit, source_path: Path, version: str) -> str:
    """Hashes every input of the check. The checkout's location is excluded, so that checkouts share results."""
    rule = subprocess.check_output(["c++", "-w", "-M", "-MG", *unit.flags, source_path], cwd=ROOT, text=True)
    dependencies = shlex.split(rule.replace("\\\n", " "))[2:]
    inputs = [version, hash_file(".clang-tidy"), hash_file(__file__), hash_file(str(source_path)), *unit.flags]
    inputs += [path + hash_file(path) for path in dependencies if (ROOT / path).exists()]
    return hashlib.sha256("\n".join(inputs).replace(str(ROOT), "").encode()).hexdigest()


def check_unit(unit: TranslationUnit, version: str) -> bool:
    """Checks the concatenation of the unit's sources, since some checks apply only to the main file."""
    texts = [source.read_text() for source in unit.sources]
    locations = [
        f"{source}:{line_index + 1}"
        for source, text in zip(unit.sources, texts, strict=True)
        for line_index in range(text.count("\n"))
    ]
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as combined:
        combined.write("".join(texts))
        combined.flush()
        cache_entry = CACHE_DIRECTORY / compute_cache_key(unit, Path(combined.name), version)
        if not cache_entry.exists():
            target = ["--target=nvptx64-nvidia-cuda"] if unit.sources[0].suffix == ".cu" else []
            command = ["clang-tidy", "--quiet", "--config-file=.clang-tidy", combined.name, "--", *unit.flags, *target]
            result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
            if result.returncode != 0:
                pattern = re.escape(combined.name) + r":(\d+)"
                print(re.sub(pattern, lambda match: locations[int(match[1]) - 1], result.stdout or result.stderr))
                return False
    cache_entry.touch()
    return True


def main() -> None:
    selected_paths = [Path(argument).resolve() for argument in sys.argv[1:]] or [ROOT]
    units = [
        unit
        for unit in list_translation_units()
        if any(source.is_relative_to(path) for source in unit.sources for path in selected_paths)
    ]
    version = subprocess.run(["clang-tidy", "--version"], capture_output=True, text=True, check=True).stdout
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for cache_entry in CACHE_DIRECTORY.iterdir():
        if time.time() - cache_entry.stat().st_mtime > MAX_CACHE_AGE_SECONDS:
            cache_entry.unlink()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda unit: check_unit(unit, version), units))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
