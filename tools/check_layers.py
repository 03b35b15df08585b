"""Checks that #include lines follow the layer order. Usage: check_layers.py [REPOSITORY_ROOT]."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A layer may include itself and the layers before it.
LAYERS = (
    "base",
    "kernel",
    "backend",
    "transfer",
    "chunk",
    "optim",
    "config",
    "trace",
    "plan",
    "runtime",
    "distributed",
    "checkpoint",
    "report",
    "simulation",
    "engine",
    "python",
)
INCLUDE_DIRECTORIES = ("src", "include", ".", "tools", "tests")
LIBTORCH_PREFIXES = ("ATen/", "c10/", "torch/")
INCLUDE_PATTERN = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def get_layer(path: Path) -> str | None:
    """Returns the layer of a path relative to the root, or None outside src/ and cuda/."""
    match path.parts:
        case ("cuda", "engine", *_) | ("src", _):
            return "engine"
        case ("cuda", *_):
            return "backend"
        case ("src", directory, *_):
            return directory
    return None


def read_includes(root: Path, path: Path) -> Iterator[tuple[int, str, Path | None]]:
    """Yields each include's line number, its text, and its path if it is in the repository."""
    for line_number, line in enumerate((root / path).read_text("utf-8").splitlines(), start=1):
        if found := INCLUDE_PATTERN.match(line):
            directories = (path.parent, *INCLUDE_DIRECTORIES)
            candidates = ((root / directory / found[1]).resolve() for directory in directories)
            headers = (file for file in candidates if file.is_file() and file.is_relative_to(root))
            yield line_number, found[1], next((file.relative_to(root) for file in headers), None)


def needs_libtorch(root: Path, name: str, header: Path | None, visited: set[Path]) -> bool:
    """Returns whether the include is LibTorch's, or a public header that leads to LibTorch."""
    if header is None:
        return name.startswith(LIBTORCH_PREFIXES)
    if not header.is_relative_to("include") or header in visited:
        return False
    visited.add(header)
    return any(needs_libtorch(root, *item[1:], visited) for item in read_includes(root, header))


def check_include(root: Path, path: Path, name: str, header: Path | None) -> str | None:
    """Returns the rule that the file at `path` violates by including `name`, if any."""
    layer = get_layer(path)
    if layer is None:
        if header and header.is_relative_to("tools/command"):
            return None if path.is_relative_to("tools/command") else "no tool may use tools/command"
        return None
    if header and header.parts[0] in ("tools", "tests"):
        return f"{path.parts[0]}/ may not use {header.parts[0]}/"
    later_layers = LAYERS[LAYERS.index(layer) + 1 :]
    if header and get_layer(header) in later_layers:
        return f"layer {layer} may not use the later layer {get_layer(header)}"
    if "engine" in later_layers and needs_libtorch(root, name, header, set()):
        return f"layer {layer} may not use LibTorch"
    return None


def find_violations(root: Path) -> Iterator[str]:
    for directory in ("src", "cuda", "tools"):
        for file in sorted((root / directory).rglob("*")):
            if file.suffix not in (".h", ".cc", ".cu"):
                continue
            path = file.relative_to(root)
            if get_layer(path) not in (*LAYERS, None):
                yield f"{path}: its directory is not in LAYERS in tools/check_layers.py"
                continue
            for line_number, name, header in read_includes(root, path):
                if rule := check_include(root, path, name, header):
                    yield f"{path}:{line_number}: includes {name}, but {rule}"


def main() -> int:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent
    violations = list(find_violations(root.resolve()))
    for violation in violations:
        print(violation)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
