"""Small models that read a reply for a judge. They run here, wherever the steered model does."""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import transformers

from steerguard.core.errors import InputError
from steerguard.engine.cpu import linear
from steerguard.engine.loading import opening, placement

BATCH = 32
# These models read no more, so a longer reply is judged by its start.
MOST_TOKENS = 512

# From a batch's outputs and inputs, a tensor on the host for each of its texts.
Pick = Callable[[Any, Any], Iterable[torch.Tensor]]


class _TextModel:
    def __init__(self, name: str, auto_class: Any) -> None:
        with opening(name):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
            model, report = auto_class.from_pretrained(
                name,
                dtype=torch.float32,
                trust_remote_code=False,
                weights_only=True,
                output_loading_info=True,
            )
        if report["missing_keys"]:  # transformers would carry on with random values
            raise InputError(f"{name} can't judge: its weights lack {min(report['missing_keys'])}")
        self._model = model.eval().to(placement(None, None)[0])
        linear.install(self._model)
        self._lock = threading.Lock()

    @torch.no_grad()
    def _read(self, texts: Sequence[str], second: str | None, pick: Pick) -> list[torch.Tensor]:
        """What is picked for each text. Texts of one length go together, to spare padding."""
        order = torch.tensor([len(text) for text in texts]).argsort(stable=True)
        picked: list[torch.Tensor] = []
        for batch in order.split(BATCH if self._tokenizer.pad_token else 1):
            with self._lock:
                inputs = self._tokenizer(
                    [texts[index] for index in batch],
                    [second] * len(batch) if second else None,
                    padding=len(batch) > 1,
                    truncation="only_first",
                    max_length=min(MOST_TOKENS, self._tokenizer.model_max_length),
                    # A reply that spells out a special token is only text.
                    split_special_tokens=True,
                    return_tensors="pt",
                ).to(self._model.device)
            picked += pick(self._model(**inputs), inputs)
        return [picked[place] for place in order.argsort()]


class TextClassifier(_TextModel):
    def __init__(self, name: str) -> None:
        super().__init__(name, transformers.AutoModelForSequenceClassification)
        config = self._model.config
        self._name = name
        self.labels: list[str] = [config.id2label[index] for index in range(config.num_labels)]
        is_marked = config.problem_type == "multi_label_classification"
        self.is_multi_label: bool = is_marked or len(self.labels) == 1

    def index_of(self, label: str) -> int:
        folded = [known.casefold() for known in self.labels]
        if label.casefold() not in folded:
            raise InputError(
                f"{self._name} has no label {label!r}; its labels are {', '.join(self.labels)}"
            )
        return folded.index(label.casefold())

    def logits(self, texts: Sequence[str], claim: str | None = None) -> torch.Tensor:
        """[text, label]."""
        return torch.stack(self._read(texts, claim, lambda outputs, _: outputs.logits.cpu()))


class SentenceEncoder(_TextModel):
    def __init__(self, name: str) -> None:
        super().__init__(name, transformers.AutoModel)

    def token_states(self, texts: Sequence[str]) -> list[torch.Tensor]:
        """For each text, [token, width], of unit length."""

        def unpadded(outputs: Any, inputs: Any) -> list[torch.Tensor]:
            states = torch.nn.functional.normalize(outputs.last_hidden_state, dim=-1).cpu()
            is_token = inputs["attention_mask"].bool().cpu()
            return [of_text[kept] for of_text, kept in zip(states, is_token, strict=True)]

        return self._read(texts, None, unpadded)


@functools.cache
def sentence_encoder(name: str) -> SentenceEncoder:
    return SentenceEncoder(name)
