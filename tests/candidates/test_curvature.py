"""Steps are shaped by the Fisher matrix of the known answers."""

import pytest
import torch

from evals.planted import SEA, WIDTH, direction
from steerguard import SteeringVector
from steerguard.candidates.tuning.curvature import Whitening, fisher_samples
from steerguard.core.edit import BASELINE, Edit
from steerguard.engine.session import Line
from steerguard.tasks.embedded import closed_questions


def test_shaped_steps_disturb_the_answers_less_than_plain_ones_of_their_length(talker):
    session = talker._session()
    lines = [Line(BASELINE, session.codec.prompt(i.prompt)) for i in closed_questions("tuning")]
    lessons = session.lessons(lines, 1)
    samples = fisher_samples(session, direction("any", {SEA: 1}), lessons, 0)
    assert samples.shape == (len(lines), 1, WIDTH)

    def damage(steps):
        vectors = [SteeringVector("", {0: step / step.norm() / 2}) for (step,) in steps]
        cells = [(Edit.steering(v), lesson.row) for v in vectors for lesson in lessons]
        return session.divergence(cells).sum()

    plain = torch.randn(16, 1, WIDTH, generator=torch.Generator().manual_seed(0))
    assert damage(Whitening.of(samples)(plain)) < 0.5 * damage(plain)


@pytest.mark.parametrize("scale", [0, 1e-6, 1e6])
def test_random_steps_keep_their_size_whatever_the_gradients(scale):
    generator = torch.Generator().manual_seed(0)
    samples = scale * torch.randn(20, 8, 64, generator=generator) * torch.linspace(0, 9, 64)
    steps = torch.randn(50, 8, 64, generator=generator)
    assert 0.95 < Whitening.of(samples)(steps).norm() / steps.norm() < 1.05
