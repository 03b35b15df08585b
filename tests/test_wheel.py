import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

# Exceptions propagate in both directions between the extension's libstdc++ and the process's.
TRAINING_PROGRAM = """
import chunktide, pytest, torch
model = torch.nn.Linear(256, 256)
with pytest.raises(torch.OutOfMemoryError, match="Raise device_budget"):
    chunktide.initialize(model=model, config={"chunktide": {"device_budget": 1024}})
config = {"chunktide": {"use_cuda": False, "device_budget": "2MiB"}}
engine = chunktide.initialize(model=model, config=config)[0]
with pytest.raises(torch.OutOfMemoryError, match="is needed"):
    engine(torch.ones(4096, 256))
engine.backward(engine(torch.ones(256)).sum())
engine.step()
print(engine.plan())
"""


def test_extension_needs_no_recent_libstdcxx_symbol():
    package_directory = Path(importlib.util.find_spec("chunktide").origin).parent
    symbols = subprocess.check_output(
        ["nm", "-Du", *package_directory.glob("_native*.so")], text=True
    )
    assert set(re.findall(r"@(\w*CXX\S+)", symbols)) == {"CXXABI_1.3"}
    assert "__cxa_get_globals@" in symbols


def test_package_trains_with_oldest_system_libstdcxx_preloaded():
    libraries = sorted(Path("/usr/lib").glob(f"{os.uname().machine}-*/libstdc++.so.6.0.*"))
    if not libraries:
        pytest.skip("the system has no libstdc++ in Debian's location")
    environment = os.environ | {"LD_PRELOAD": str(libraries[0])}
    output = subprocess.check_output(
        [sys.executable, "-c", TRAINING_PROGRAM], env=environment, text=True
    )
    assert "resident" in output
