"""Hooks for code that reads weights without the dispatcher: kernels, Inductor, repr and pickle.

The hooks are plain functions, so that a model that has them can still be copied and pickled.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from . import _native

# The modules of these packages read weights only through dispatched operators.
_TRUSTED_PACKAGES = {"torch", "transformers", "peft"}


@contextmanager
def held(
    weights: torch.nn.Module | Iterable[torch.Tensor], *, write: bool = False
) -> Iterator[None]:
    """Acquires `weights` on the device, for code that calls their data_ptr().

    Autograd functions that are applied in this context acquire them again in backward. A write
    through data_ptr() persists only if `write` is true.
    """
    if isinstance(weights, torch.Tensor):
        weights = [weights]
    elif isinstance(weights, torch.nn.Module):
        weights = weights.parameters()
    with closing(_native.HeldWeights(list(weights), write)):
        yield


class _OpenScopes(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[torch.nn.Module, _native.HeldWeights]] = []


_open_scopes = _OpenScopes()


def _acquire_weights(module: torch.nn.Module, _inputs: Any, *, recurse: bool) -> None:
    if not torch.compiler.is_compiling():
        scope = _native.HeldWeights(list(module.parameters(recurse)), False)
        _open_scopes.stack.append((module, scope))


def _release_weights(module: torch.nn.Module, _inputs: Any, _output: Any) -> None:
    if torch.compiler.is_compiling():
        return
    if _open_scopes.stack and _open_scopes.stack[-1][0] is module:
        _open_scopes.stack.pop()[1].close()


_weight_copies: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
# The ids of the weights that `state_dict` returns in their export dtypes.
exported_weight_ids: ContextVar[Container[int]] = ContextVar("exported_weight_ids", default=())


def _copy_weights(
    module: torch.nn.Module, state: dict[str, Any], prefix: str, _metadata: Any
) -> None:
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if value is None or value is weight or not _native.is_managed(value):
            continue
        # Tied weights share one copy, so that serializers detect the tie.
        copy = _weight_copies.get(id(weight))
        if copy is None or not any(other is copy for other in state.values()):
            # An inference tensor rejects in-place writes, which would not change the model.
            is_exported = id(weight) in exported_weight_ids.get()
            read = _native.copy_for_export if is_exported else _native.copy_to_cpu
            with torch.inference_mode():
                copy = _weight_copies[id(weight)] = read(value)
        state[prefix + name] = copy


def _reject_assign(
    module: torch.nn.Module, _state: Any, _prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    if metadata.get("assign_to_params_buffers") and any(
        map(_native.is_managed, module.parameters(recurse=False))
    ):
        raise RuntimeError("assign=True would replace weights that chunktide manages. Omit it")


def install_hooks(model: torch.nn.Module) -> list[RemovableHandle]:
    _patch_torch()
    handles = []
    for module in model.modules():
        owns_weights = next(module.parameters(recurse=False), None) is not None
        if owns_weights:
            handles.append(module._register_state_dict_hook(_copy_weights))
            handles.append(module.register_load_state_dict_pre_hook(_reject_assign))
        if str(getattr(module.forward, "__module__", "")).partition(".")[0] in _TRUSTED_PACKAGES:
            continue
        # A fused kernel may also read the weights of its module's children, if all are leaves.
        recurse = module is not model and all(
            next(child.children(), None) is None for child in module.children()
        )
        if owns_weights or (recurse and next(module.parameters(), None) is not None):
            acquire = functools.partial(_acquire_weights, recurse=recurse)
            handles.append(module.register_forward_pre_hook(acquire))
            handles.append(module.register_forward_hook(_release_weights, always_call=True))
    return handles


def _wrap_with_cpu_copy(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def patched(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if _native.is_managed(tensor):
            tensor = _native.copy_to_cpu(tensor).requires_grad_(tensor.requires_grad)
        return method(tensor, *args, **kwargs)

    return patched


def _wrap_with_held_inputs(compiler: Callable[..., Any]) -> Callable[..., Any]:
    def filter_tensors(values: Iterable[Any]) -> list[torch.Tensor]:
        return [value for value in values if isinstance(value, torch.Tensor)]

    @functools.wraps(compiler)
    def patched(self: Any, graph: torch.fx.GraphModule, examples: list[Any], **options: Any) -> Any:
        with held(filter_tensors(examples)):
            compiled = compiler(self, graph, examples, **options)

        @functools.wraps(compiled)
        def run_compiled(*inputs: Any) -> Any:
            with held(filter_tensors(inputs)):
                return compiled(*inputs)

        return run_compiled

    return patched


@functools.cache
def _patch_torch() -> None:
    """Wraps three PyTorch methods. Their behaviour for unmanaged tensors does not change.

    Module hooks cannot intercept them: a weight's view is a plain tensor, and code can be compiled
    at any time.
    """
    for owner, name, wrap in (
        (torch.Tensor, "__repr__", _wrap_with_cpu_copy),
        (torch.Tensor, "__reduce_ex__", _wrap_with_cpu_copy),
        (torch._TorchCompileInductorWrapper, "__call__", _wrap_with_held_inputs),
    ):
        setattr(owner, name, wrap(getattr(owner, name)))
