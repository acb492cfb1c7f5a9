"""What the benchmarks and studies share: options, timing, and tables in Markdown."""

import argparse
import platform
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers

from steerguard import Effect, SteeringVector

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser(description: str | None) -> argparse.ArgumentParser:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", ".*past_key_values.*", FutureWarning)  # the name that every 5.x release takes
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--model", default=MODEL, help="a hub name or a folder")
    return made


def machine() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    return f"{device} ({platform.machine()}), torch {torch.__version__}, transformers {transformers.__version__}"


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The best of `repeats`."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def random_vectors(count: int, layer: int, width: int, seed: int = 0) -> list[SteeringVector]:
    rows = torch.randn(count, width, generator=torch.Generator().manual_seed(seed))
    return [SteeringVector(f"random{index}", {layer: row}, kind="random") for index, row in enumerate(rows)]


def markdown(rows: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, Effect):
            return f"{value.mean:.3f} [{value.low:.3f}, {value.high:.3f}]"
        return "–" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)

    lines = [list(rows[0]), ["---"] * len(rows[0]), *([cell(value) for value in row.values()] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
