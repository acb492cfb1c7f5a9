"""Float32 matrix products, through whichever of torch's libraries is quickest on this processor.

Its default one leaves AVX-512 idle on AMD processors, where oneDNN is twice as fast. On Intel's,
or with only AVX2, the default is about a seventh faster than oneDNN.
"""

import functools
from typing import Any

import torch


def is_x86() -> bool:
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _is_intel() -> bool:
    """False under torch 2.10, which doesn't name the processor."""
    if not hasattr(torch.cpu, "get_capabilities"):
        return False
    return torch.cpu.get_capabilities().get("cpu_name", "").startswith("Intel")


@functools.cache
def uses_onednn() -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and not _is_intel() and torch.backends.mkldnn.is_available()


def product(
    states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """What `torch.nn.functional.linear` gives, in float32 and with no gradient."""
    if not uses_onednn() or not states.numel():
        return torch.nn.functional.linear(states, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")


class FrozenProduct(torch.autograd.Function):
    """`product`, with a gradient for the states alone."""

    @staticmethod
    def forward(
        context: Any, states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        context.weight = weight
        return product(states, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return product(gradients[0], context.weight.T), None, None


class FastLinear(torch.nn.Linear):
    # FBGEMM's copy of the weight, while `packing` has it in use.
    packed: torch.ScriptObject | None = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.requires_grad:
            return FrozenProduct.apply(input, self.weight, self.bias)  # type: ignore[no-untyped-call]
        if self.packed is None:
            return product(input, self.weight, self.bias)
        output = torch.ops.quantized.linear_dynamic_fp16(input, self.packed)
        return output if self.bias is None else output.add_(self.bias)


def is_plain(module: torch.nn.Module) -> bool:
    """Whether it is a float32 product on the CPU, and nothing more."""
    if type(module) not in (torch.nn.Linear, FastLinear) or "forward" in vars(module):
        return False
    weight = module.weight
    return type(weight) is torch.nn.Parameter and weight.is_cpu and weight.dtype == torch.float32


def install(twin: torch.nn.Module) -> bool:
    """Returns whether any layer was changed."""
    layers = list(filter(is_plain, twin.modules())) if is_x86() else []
    for layer in layers:
        layer.__class__ = FastLinear
    return bool(layers)
