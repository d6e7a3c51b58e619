import argparse
import importlib
import os
import tempfile
from pathlib import Path

BENCHMARK_NAMES = ("prepare", "semantics", "model", "scoring", "scale", "haxby", "null", "bids", "brain_maps")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time each step. Use an idle machine.")
    parser.add_argument("--only", nargs="+", choices=BENCHMARK_NAMES, default=BENCHMARK_NAMES)
    parser.add_argument("--sizes", nargs="+", choices=("small", "large"), default=("small", "large"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache_directory:
        # Set before huggingface_hub is imported, so that the user's CLIP cache is not used.
        os.environ["HF_ASSETS_CACHE"] = cache_directory
        for name in arguments.only:
            for size in arguments.sizes:
                with tempfile.TemporaryDirectory() as working_directory:
                    results = importlib.import_module(f"benchmarks.{name}").measure(
                        Path(working_directory), size == "large"
                    )
                lines = [f"  {label:72}{value:10.2f}" for label, value in results.items()]
                print(f"\n{name}, {size}", *lines, sep="\n")


if __name__ == "__main__":
    main()
