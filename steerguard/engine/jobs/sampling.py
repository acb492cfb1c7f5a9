"""Turn one step's logits into each line's next token."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from steerguard.engine.jobs.types import DecodeLine, Favour, GenerateRequest

# Guidance would lift tokens that are absurd under both prompts, if they are more so under the
# second. So it picks among those with this share of the likeliest one's probability.
PLAUSIBLE = 0.003


class Favouring:
    """`gains` [line, token] is what is left of a favour for each line."""

    def __init__(self, favour: Favour, lines: int, device: torch.device) -> None:
        self.favour = favour
        self.tokens = torch.tensor(favour["tokens"], device=device)
        nats = torch.tensor(favour["nats"], dtype=torch.float32, device=device)
        self.fadings = favour["fading"] ** (nats / nats.max())
        self.gains = nats.repeat(lines, 1)

    def added(self, logits: torch.Tensor, live: list[int], step: int) -> torch.Tensor:
        if step < self.favour["first_step"]:
            return logits
        return logits.float().index_add_(1, self.tokens, self.gains[live])

    def spend(self, written: torch.Tensor, live: list[int]) -> None:
        is_used = self.tokens == written[:, None]
        fading = torch.where(is_used, self.fadings, 1.0).amin(1, keepdim=True)
        self.gains[live] *= fading * ~is_used


class Sampler:
    """Greedy choice under Gumbel noise is sampling.

    Each seed has a stream of noise on the device. So a line repeats whatever shares its batch, and
    lines with one seed meet the same noise under every edit. `live` lists the lines, by index,
    that a step's rows belong to.
    """

    def __init__(self, request: GenerateRequest, lines: Sequence[DecodeLine]) -> None:
        self.request = request
        self.lines = lines
        self.streams: dict[int, torch.Generator] = {}
        self.favouring: Favouring | None = None

    def step(
        self, logits: torch.Tensor, live: list[int], step: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Logits whose largest is each line's next token, and the forecast if one is wanted."""
        favour = self.request["favour"]
        if favour and not step:
            self.favouring = Favouring(favour, len(self.lines), logits.device)
        logits = self.guided(logits, live)
        if self.favouring:
            logits = self.favouring.added(logits, live, step)
        forecast = self.forecast(logits) if self.request["likeliest"] else None
        logits = self.noised(logits, live)
        if self.favouring:
            self.favouring.spend(logits.max(-1).indices, live)
        return logits, forecast

    def guided(self, logits: torch.Tensor, live: Sequence[int]) -> torch.Tensor:
        """Both lines of a pair get the first one's logits, pushed away from the second one's.

        They share a seed too, and so write the same reply.
        """
        guidance = self.request["guidance"]
        if not guidance:
            return logits
        rows = {line: row for row, line in enumerate(live)}
        pairs = [(rows[line - line % 2], rows[line - line % 2 + 1]) for line in live]
        toward, away = logits.float()[torch.tensor(pairs).T.to(logits.device)]
        is_absurd = toward < toward.amax(-1, keepdim=True) + math.log(PLAUSIBLE)
        return away.lerp_(toward, 1 + guidance).masked_fill_(is_absurd, -math.inf)

    def forecast(self, logits: torch.Tensor) -> torch.Tensor:
        """One step of a `Forecast` for each line, as [line, 2, k]."""
        count = min(self.request["likeliest"], logits.shape[1])
        probabilities, tokens = logits.softmax(-1, dtype=torch.float32).topk(count)
        return torch.stack([tokens.float(), probabilities], dim=1)

    def noised(self, logits: torch.Tensor, live: Sequence[int]) -> torch.Tensor:
        """One step's `logits` [line, vocabulary], of which the largest is now a sample.

        They are overwritten, since fresh memory of that size costs more than the noise does.
        """
        rows_by_seed: dict[int, list[int]] = {}
        for row, line in enumerate(live):
            if self.lines[line]["temperature"]:
                rows_by_seed.setdefault(self.lines[line]["seed"], []).append(row)
        if rows_by_seed:
            logits = logits.float()
        for seed, rows in rows_by_seed.items():
            if seed not in self.streams:
                self.streams[seed] = torch.Generator(logits.device).manual_seed(seed)
            uniform = torch.rand(
                logits.shape[1], generator=self.streams[seed], device=logits.device
            )
            negated_gumbel = uniform.log_().neg_().log_()
            for row in rows:
                logits[row].sub_(negated_gumbel, alpha=self.lines[live[row]]["temperature"])
        return logits
