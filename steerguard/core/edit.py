"""Steering, ablating and patching, as one kind of value."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from steerguard.core.hashing import digest
from steerguard.core.positions import SPANS, Span, Window
from steerguard.core.vector import SteeringVector


@dataclass(frozen=True, eq=False)
class Term:
    """h -> h - alpha * basis basisᵀ h + shift, at one layer's output, on the steps in `span`.

    `shift` is [d], or [steps, d] with one row for each step of the span.
    """

    layer: int
    span: Span
    shift: torch.Tensor | None = None
    basis: torch.Tensor | None = None
    alpha: float = 1.0

    @property
    def vector(self) -> torch.Tensor | None:
        """Its shift, if all that it does is to add that at every step."""
        is_constant = self.shift is not None and self.shift.ndim == 1
        return self.shift if is_constant and self.basis is None else None


@dataclass(frozen=True, eq=False)
class Edit:
    """Terms, applied in order. With none it is the unedited model."""

    terms: tuple[Term, ...] = ()

    @classmethod
    def steering(
        cls, vector: SteeringVector, positions: str | None = None, window: Window | None = None
    ) -> "Edit":
        """Add `vector`, at its own positions and window unless others are given."""
        steps = vector.steps(positions, window)
        return cls(tuple(Term(layer, steps, shift=vector[layer]) for layer in vector.layers))

    @classmethod
    def ablation(
        cls,
        layer: int,
        basis: torch.Tensor,
        alpha: float = 1.0,
        steps: Span = SPANS["decode"],
        keep: torch.Tensor | None = None,
    ) -> "Edit":
        """Remove the state's part in `basis`, or only its deviation from the mean `keep`."""
        basis = basis.float().contiguous()
        shift = None if keep is None else alpha * basis @ (basis.T @ keep.float())
        return cls((Term(layer, steps, shift, basis, alpha),))

    def from_step(self, step: int) -> "Edit":
        """Of constant terms: the same, but with the steps before this one left alone."""
        late = (replace(term, span=(max(term.span[0], step), term.span[1])) for term in self.terms)
        return Edit(tuple(late))

    def then(self, term: Term) -> "Edit":
        return Edit((*self.terms, term))

    @cached_property
    def first_step(self) -> int:
        return min((term.span[0] for term in self.terms), default=0)

    @property
    def edits_prompt(self) -> bool:
        """Whether it reaches prompt tokens before the last, and so can't share them."""
        return self.first_step < 0

    @property
    def is_vector(self) -> bool:
        """Whether it only adds one vector at each of its layers."""
        layers = {term.layer for term in self.terms if term.vector is not None}
        return 0 < len(layers) == len(self.terms)

    @cached_property
    def digest(self) -> str:
        parts: list[object] = []
        for term in self.terms:
            parts += [term.layer, term.span, float(term.alpha)]
            parts += [
                None if tensor is None else tensor.numpy().tobytes()
                for tensor in (term.shift, term.basis)
            ]
        return digest(*parts)


BASELINE = Edit()
