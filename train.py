"""`python train.py CONFIG [key=value ...] --out DIR` is `jaxgate train ...`."""

import sys

from jaxgate.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
