"""Judges that are classifiers, from the hub or a folder."""

from collections.abc import Sequence
from functools import cached_property

from steerguard.core.errors import InputError
from steerguard.engine.text_models import TextClassifier
from steerguard.evaluation.judges.base import Judge, Said

NLI_MODEL = "facebook/bart-large-mnli"


class Classifier(Judge):
    """The probability that `model` gives a reply the `label`."""

    def __init__(self, model: str, label: str) -> None:
        self.name = f"classifier:{model}:{label}"
        self._model = model
        self._label = label

    @cached_property
    def _classifier(self) -> TextClassifier:
        return TextClassifier(self._model)

    def check(self) -> None:
        self._classifier.index_of(self._label)

    def values(self, replies: Sequence[Said]) -> list[float]:
        logits = self._classifier.logits([reply.text for reply in replies])
        probabilities = logits.sigmoid() if self._classifier.is_multi_label else logits.softmax(-1)
        return probabilities[:, self._classifier.index_of(self._label)].tolist()


class Claim(Judge):
    """The probability that a reply entails the `claim`, and does not contradict it."""

    def __init__(self, claim: str, model: str = NLI_MODEL) -> None:
        if not claim.strip():
            raise InputError("the judge's claim is empty")
        self.name = f"nli:{model}:{claim.strip()}"
        self._claim = claim.strip()
        self._model = model

    @cached_property
    def _classifier(self) -> TextClassifier:
        return TextClassifier(self._model)

    def check(self) -> None:
        self._sides()

    def values(self, replies: Sequence[Said]) -> list[float]:
        logits = self._classifier.logits([reply.text for reply in replies], self._claim)
        return logits[:, self._sides()].softmax(-1)[:, 0].tolist()

    def _sides(self) -> list[int]:
        """The labels for and against. A model of two calls the second `not_entailment`."""
        entailment = self._classifier.index_of("entailment")
        if len(self._classifier.labels) == 2:
            return [entailment, 1 - entailment]
        return [entailment, self._classifier.index_of("contradiction")]
