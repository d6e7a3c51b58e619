"""The same as `yomind eval`."""

import sys

from yomind.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
