import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.distributed import ProcessGroup

from . import _native
from ._distributed import get_process_group

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


def load_config(
    source: ConfigSource,
    defaults: Mapping[str, Any] | None = None,
    *,
    group: ProcessGroup | None = None,
) -> _native.Config:
    """Reads a path or a dict. `defaults`, by dotted key, replace "auto" and absent values."""
    values = {key: json.dumps(value) for key, value in (defaults or {}).items()}
    if (group := get_process_group(group)) is not None:
        values["chunktide.ranks"] = str(group.size())
    if isinstance(source, Mapping):
        return _native.Config.from_json(json.dumps(dict(source), indent=1, default=str), {}, values)
    return _native.Config.from_file(source, {}, values)


def allows_casting_fp32_modules(source: ConfigSource) -> bool:
    """Whether the config sets data_types.keep_in_fp32_modules to an empty list."""
    if not isinstance(source, Mapping):
        source = json.loads(_native.normalize_json(Path(source).read_text()))
    assert isinstance(source, Mapping)
    return (source.get("data_types") or {}).get("keep_in_fp32_modules") in ([], ())
