import subprocess
import sys
from pathlib import Path

import pytest

CHECKER_PATH = Path(__file__).parent.parent / "tools" / "check_layers.py"

VALID_TREE = {
    "include/chunktide/config.h": "#include <string>",
    "include/chunktide/engine.h": '#include <ATen/core/Tensor.h>\n#include "chunktide/config.h"',
    "include/chunktide/chunktide.h": '#include "chunktide/engine.h"',
    "src/base/bytes.h": '#include "absl/status/status.h"\n// #include "plan/plan.h"',
    "src/config/reader.h": '#include "base/bytes.h"\n#include "chunktide/config.h"',
    "src/backend/backend.h": '#include "base/bytes.h"',
    "src/plan/plan.h": '#include "backend/backend.h"\n#include "config/reader.h"',
    "src/engine/engine.h": '#include <torch/torch.h>\n#include "cuda/engine/allocator.h"',
    "src/python/module.h": '#include "chunktide/chunktide.h"\n#include "engine/engine.h"',
    "src/version.cc": '#include "chunktide/chunktide.h"',
    "cuda/kernels.h": '#include "backend/backend.h"',
    "cuda/engine/allocator.h": '#include <c10/core/Allocator.h>\n#include "plan/plan.h"',
    "tools/data/npy.h": '#include "engine/engine.h"',
    "tools/command/flags.h": '#include "data/npy.h"',
    "tools/command/main.cc": '#include "command/flags.h"',
    "tests/support/status.h": '#include "command/flags.h"',
}


def run_checker(root, extra_files):
    for name, text in (VALID_TREE | extra_files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    result = subprocess.run([sys.executable, CHECKER_PATH, root], capture_output=True, text=True)
    assert result.stderr == ""
    return result.returncode, result.stdout.splitlines()


def test_accepts_includes_in_layer_order(tmp_path):
    assert run_checker(tmp_path, {}) == (0, [])


@pytest.mark.parametrize(
    ("path", "header", "expected_rule"),
    [
        ("src/base/a.cc", '"config/reader.h"', "layer base may not use the later layer config"),
        ("src/base/a.cc", '"../plan/plan.h"', "layer base may not use the later layer plan"),
        ("src/kernel/a.h", '"cuda/kernels.h"', "layer kernel may not use the later layer backend"),
        ("cuda/a.cu", '"plan/plan.h"', "layer backend may not use the later layer plan"),
        (
            "cuda/engine/a.cc",
            '"python/module.h"',
            "layer engine may not use the later layer python",
        ),
        ("cuda/a.cc", "<c10/core/Device.h>", "layer backend may not use LibTorch"),
        ("src/simulation/a.cc", '"torch/torch.h"', "layer simulation may not use LibTorch"),
        ("src/plan/a.cc", '"chunktide/chunktide.h"', "layer plan may not use LibTorch"),
        ("src/engine/a.cc", '"data/npy.h"', "src/ may not use tools/"),
        ("src/plan/a.cc", '"support/status.h"', "src/ may not use tests/"),
        ("tools/data/a.cc", '"command/flags.h"', "no tool may use tools/command"),
    ],
)
def test_reports_violation_with_path_and_line(tmp_path, path, header, expected_rule):
    expected = f"{path}:2: includes {header[1:-1]}, but {expected_rule}"
    assert run_checker(tmp_path, {path: f"\n#include {header}\n"}) == (1, [expected])


def test_reports_every_violation_and_unknown_directory(tmp_path):
    exit_code, lines = run_checker(
        tmp_path,
        {"src/base/a.cc": '#include "plan/plan.h"\n#include <ATen/ATen.h>', "src/extra/a.h": ""},
    )
    assert exit_code == 1
    assert [line.split(": ")[0] for line in lines] == [
        "src/base/a.cc:1",
        "src/base/a.cc:2",
        "src/extra/a.h",
    ]
