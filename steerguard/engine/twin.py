"""A model's twin: new module objects around the same weights, hooks and adapters.

nnsight, eval() and the CPU kernels change the modules that they are given, so they get these.
Nothing but the modules is copied. A quantised layer's state, which moves on first use, stays one.
"""

import copy
import functools
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from steerguard.engine import anatomy
from steerguard.engine.steering.hooks import SteeringHook

# What `steer`, `compile` and `train` set, and the twin does without.
IGNORED = frozenset({"generate", "_compiled_call_impl", "_compiled_call", "training"})
# Flash attention takes no 4D mask, and on a GPU it ends the process when given one.
MASKABLE_ATTENTION = ("sdpa", "eager")


def twin_of(model: Any) -> Any:
    twins = {id(module): object.__new__(type(module)) for module in model.modules()}
    copies: dict[int, Any] = dict(twins)
    for module in model.modules():
        attributes = _attributes(module).items()
        vars(twins[id(module)]).update({name: _copied(value, copies) for name, value in attributes})
    twin = twins[id(model)].eval()
    twin.generation_config = transformers.GenerationConfig()
    config = anatomy.text_config(twin)
    if config._attn_implementation not in MASKABLE_ATTENTION:
        config._attn_implementation = "sdpa" if twin._supports_sdpa else "eager"
    return twin


@contextmanager
def frozen(twin: Any) -> Iterator[None]:
    """Inside, the twin's weights need no gradient, so a backward pass keeps nothing for them.

    It is undone, since these views would keep alive the weights that a user moves or converts.
    """
    trainable = [
        (module._parameters, name, weight)
        for module in twin.modules()
        for name, weight in module._parameters.items()
        if type(weight) is torch.nn.Parameter and weight.requires_grad
    ]
    with torch.inference_mode(False):
        for parameters, name, weight in trainable:
            parameters[name] = torch.nn.Parameter(weight.data, requires_grad=False)
    try:
        yield
    finally:
        for parameters, name, weight in trainable:
            parameters[name] = weight


def fingerprint(model: Any) -> object:
    """It changes when a twin would: with any module, hook, setting, adapter or weight's place.

    Weights that change in place are the twin's too. Objects count by their id, which stays theirs
    for as long as the twin holds them.
    """
    modules = tuple((type(module), _summary(_attributes(module))) for module in model.modules())
    return modules, _summary(vars(model.config)), _summary(vars(anatomy.text_config(model)))


def is_altered(model: Any) -> bool:
    """Whether it computes something that its weights and its config don't tell."""
    for module in model.modules():
        attributes = _attributes(module)
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        has_own_forward = "forward" in attributes and "_hf_hook" not in attributes
        if has_own_forward or "_active_adapter" in attributes or any(map(_is_users, hooks)):
            return True
    return False


def _is_users(hook: object) -> bool:
    is_library = getattr(hook, "__module__", "").startswith("transformers.")
    return not is_library and not isinstance(hook, SteeringHook)


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(module).items() if name not in IGNORED}
    # A compiled forward would run the original's modules.
    while hasattr(attributes.get("forward"), "_torchdynamo_orig_callable"):
        attributes["forward"] = attributes["forward"]._torchdynamo_orig_callable
    return attributes


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """`value` as the twin holds it. `copies` has what was made so far, by the original's id."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, dict):
        entries = copy.copy(value)
        for key, entry in list(value.items()):
            if isinstance(entry, SteeringHook):
                del entries[key]
            else:
                entries[key] = _copied(entry, copies)
        return entries
    if type(value) in (list, set):
        return type(value)(_copied(entry, copies) for entry in value)
    if isinstance(value, transformers.PreTrainedConfig):
        return copy.deepcopy(value, copies)
    # accelerate gives a module a forward of its own, which is bound to it in these two ways.
    if isinstance(value, types.MethodType) and id(value.__self__) in copies:
        return types.MethodType(value.__func__, copies[id(value.__self__)])
    if isinstance(value, functools.partial):
        arguments = [_copied(argument, copies) for argument in value.args]
        return functools.partial(_copied(value.func, copies), *arguments, **value.keywords)
    return value


def _summary(value: Any) -> object:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        kept = ((key, entry) for key, entry in value.items() if not isinstance(entry, SteeringHook))
        return tuple((key, _summary(entry)) for key, entry in kept) if value else ()
    if isinstance(value, list | tuple | set):
        return tuple(map(_summary, value))
    if isinstance(value, torch.Tensor):
        return id(value), value.dtype, value.device, value.shape
    return id(value)
