"""Checks PyTorch's version on import, before loading the extension can fail on a missing symbol."""

import re
from pathlib import Path

import torch

_built_for = Path(__file__).with_name("built_for.txt").read_text()
if re.findall(r"\d+", torch.__version__)[:3] != _built_for.split("."):
    raise ImportError(
        f"this chunktide was built for PyTorch {_built_for}, but {torch.__version__} is installed. "
        "Rebuild it from source with `pip install --no-build-isolation --no-deps`"
    )
