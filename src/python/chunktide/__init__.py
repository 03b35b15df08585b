"""Trains models that are too large for the GPU."""

from importlib.metadata import version

from . import _check_torch  # noqa: F401
from ._distributed import init_distributed
from ._engine import Engine
from ._export import export
from ._hooks import held
from ._initialize import add_config_arguments, initialize, initialize_engine
from ._native import Part, PlanReport, StepReport
from ._recompute import recompute, recompute_layers

__version__ = version("chunktide")
__all__ = [
    "Engine",
    "Part",
    "PlanReport",
    "StepReport",
    "add_config_arguments",
    "export",
    "held",
    "init_distributed",
    "initialize",
    "initialize_engine",
    "recompute",
    "recompute_layers",
]
