"""Shape tuning's steps, so that they are short in the directions that known answers feel most."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from steerguard.core.edit import Edit
from steerguard.core.vector import SteeringVector
from steerguard.engine.requests import Lesson
from steerguard.engine.session import Session

# Each factor of the Fisher matrix is raised to minus this power, after this share of its mean
# eigenvalue is added. Layers that move alike carry the behaviour too, so they are held back less.
ACROSS_LAYERS, LAYERS_DAMPING = 0.25, 0.05
WITHIN_A_LAYER, WIDTH_DAMPING = 0.5, 0.1
# A lesson gets a gradient of its own by having a vector of its own, too small to change anything.
MARK = 1e-12


@dataclass(frozen=True)
class Whitening:
    """A symmetric map of [layer, d], under which random values keep their size."""

    across_layers: torch.Tensor
    within_a_layer: torch.Tensor

    @classmethod
    def of(cls, samples: torch.Tensor) -> "Whitening":
        """From random gradients [sample, layer, d], whose covariance is the Fisher matrix."""
        # Else a few fragile answers would decide it all.
        sizes = samples.flatten(1).norm(dim=1).clamp(min=torch.finfo().tiny)
        tempered = samples / sizes.sqrt()[:, None, None]
        by_layer = torch.einsum("sld,smd->lm", tempered, tempered)
        by_coordinate = torch.einsum("sld,sle->de", tempered, tempered)
        return cls(
            _inverse_power(by_layer, ACROSS_LAYERS, LAYERS_DAMPING),
            _inverse_power(by_coordinate, WITHIN_A_LAYER, WIDTH_DAMPING),
        )

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return self.across_layers @ values @ self.within_a_layer


def fisher_samples(
    session: Session, like: SteeringVector, lessons: Sequence[Lesson], seed: int
) -> torch.Tensor:
    """[lesson, layer, d], of the unsteered model, at the layers and positions of `like`."""
    marks = (torch.full((like.width,), MARK * (index + 1)) for index in range(len(lessons)))
    edits = [Edit.steering(replace(like, layers=dict.fromkeys(like.layers, m))) for m in marks]
    cells = [(edit, lesson.row) for edit, lesson in zip(edits, lessons, strict=True)]
    found = session.fisher_samples(cells, 1, seed)
    return torch.stack([torch.cat([found[edit][n] for n in like.layers]) for edit in edits])


def _inverse_power(covariance: torch.Tensor, power: float, damping: float) -> torch.Tensor:
    mean = covariance.diagonal().mean().clamp(min=torch.finfo().tiny)
    values, vectors = torch.linalg.eigh(covariance / mean)
    scales = (values.clamp(min=0) + damping) ** -power
    scales /= scales.square().mean().sqrt()
    return (vectors * scales) @ vectors.T
