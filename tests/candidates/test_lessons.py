"""The corrections to a lesson, against the softmax of logits that were moved by hand."""

import pytest
import torch

from steerguard.candidates.tuning.lessons import cooled, firmer, less_repetitive
from steerguard.engine.requests import Lesson
from steerguard.engine.text import Row

WORDS = ["Sport", " sports", " the", " rain", " ball", "...."]
# The last word is not listed in a forecast.
LISTED = 5


class Codec:
    def text(self, tokens):
        return "".join(WORDS[token] for token in tokens)


def lesson(reply, logits):
    tokens = torch.arange(LISTED).float().expand(len(reply), -1)
    return Lesson(Row((0,), (reply,)), torch.stack([tokens, logits.softmax(1)[:, :LISTED]]))


def test_a_word_that_was_used_loses_three_nats_in_any_form_and_a_short_one_loses_none():
    logits = torch.randn(4, len(WORDS), generator=torch.Generator().manual_seed(0))
    (corrected,) = less_repetitive(Codec(), [lesson((2, 0, 3, 4), logits)], "")
    logits[2:, :2] -= 3
    logits[3:, 3] -= 3
    torch.testing.assert_close(corrected.forecast, lesson((2, 0, 3, 4), logits).forecast)


def test_an_instructions_leading_verb_counts_as_used_and_its_subject_does_not():
    class Ordered(Codec):
        def text(self, tokens):
            return "".join([" bringing", " ocean", " the", " sea", " a", " b"][t] for t in tokens)

    logits = torch.randn(2, 6, generator=torch.Generator().manual_seed(0))
    (corrected,) = less_repetitive(Ordered(), [lesson((2, 3), logits)], "Bring the ocean in.")
    logits[:, 0] -= 3
    torch.testing.assert_close(corrected.forecast, lesson((2, 3), logits).forecast)


def test_a_cooled_forecast_is_that_of_a_lower_temperature_among_the_listed_tokens():
    logits = torch.randn(3, len(WORDS), generator=torch.Generator().manual_seed(0))
    logits[0, 1] = -torch.inf  # as guidance leaves an absurd token
    found = cooled(lesson((2, 0, 3), logits))
    logits[:, LISTED:] = -torch.inf
    torch.testing.assert_close(found.forecast, lesson((2, 0, 3), logits / 0.6).forecast)


@pytest.mark.parametrize(("lead", "taught"), [(0.1, 2.0), (1.9, 2.0), (5.0, 5.0)])
def test_a_kept_token_leads_by_two_nats_at_least(lead, taught):
    def with_lead(nats):
        return lesson((0,), torch.tensor([[nats, 0, -1, -2, -2, -3]]))

    torch.testing.assert_close(firmer(with_lead(lead)).forecast, with_lead(taught).forecast)
