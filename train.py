"""The same as `yomind train`, for `accelerate launch train.py`."""

import sys

from yomind.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
