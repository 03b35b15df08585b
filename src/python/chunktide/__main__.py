"""Runs the `chunktide` CLI, a C++ executable that is installed in this package's directory."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores SIGPIPE, and the executable would inherit that disposition.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(__file__).with_name("chunktide"), ["chunktide", *sys.argv[1:]])


if __name__ == "__main__":
    main()
