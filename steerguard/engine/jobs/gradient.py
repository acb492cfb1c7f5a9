"""The job that differentiates a score with respect to the vectors that edits add.

It asks autograd for those gradients alone, so no `.grad` of the model is written.
"""

from __future__ import annotations

import torch

from steerguard.engine.jobs.forward import Forward
from steerguard.engine.jobs.heads import Head
from steerguard.engine.jobs.readers import CrossEntropyReader, Reader, Reading, places_of
from steerguard.engine.jobs.types import Budget, GradientRequest, ModelLayout, Traced

# A pass that keeps its activations takes several times the memory of one that doesn't.
PASS_DIVISOR = 4


def gradient(
    model: Traced, layout: ModelLayout, request: GradientRequest, budget: Budget
) -> dict[int, torch.Tensor]:
    """By layer, each edit's gradient as [draw, edit, d]. It is zero where an edit adds nothing."""
    with torch.inference_mode(False), torch.enable_grad():
        # The other objectives are differentiated through the logits.
        head = (request["objective"] == "teacher" and layout.get("fused_head")) or Head()
        forward = Forward(model, layout, request["edits"], head.reads_states)
        shifts = {}
        for layer, table in forward.editor.tables.items():
            if table["shifts"] is not None:
                shifts[layer] = table["shifts"] = table["shifts"].clone().requires_grad_()
        reader = GradientReader(request, head, list(shifts.values()))
        size = max(budget["pass_tokens"] // PASS_DIVISOR, 1)
        request["scorer"](forward, request, size, reader)
    totals = torch.cat(reader.totals, dim=1).cpu().split([len(rows) for rows in shifts.values()], 1)
    gradients = {}
    for layer, by_slot in zip(shifts, totals, strict=True):
        by_slot[:, 0] = 0
        gradients[layer] = by_slot[:, request["edits"]["by_layer"][layer]["slots"][:-1]]
    return gradients


class GradientReader(Reader):
    """Adds each pass's gradients into `totals`, which are [draw, slot, d] for each of `shifts`."""

    differentiates = True

    def __init__(self, request: GradientRequest, head: Head, shifts: list[torch.Tensor]) -> None:
        self.request = request
        self.shifts = shifts
        kind = CrossEntropyReader if request["objective"] == "kl" else Reader
        self.values = kind(request, head)
        self.totals = [rows.new_zeros(request["draws"], *rows.shape) for rows in shifts]
        self.noise = torch.Generator(shifts[0].device).manual_seed(request["seed"])

    def forget_rows(self) -> None:
        self.values.forget_rows()

    def take(self, outputs: torch.Tensor, readings: list[Reading]) -> bool:
        weights = self._token_weights(readings).to(outputs.device)
        if self.request["objective"] == "fisher":
            logits = outputs[places_of(readings).to(outputs.device)]
            self._take_fisher(logits.float(), weights)
        elif self.request["objective"] == "teacher":
            self._take_teacher(outputs, readings, weights)
        else:
            self._add(0, self.values.token_values(outputs, readings), weights)
        return True

    def _take_teacher(
        self, outputs: torch.Tensor, readings: list[Reading], weights: torch.Tensor
    ) -> None:
        forecasts = [self.request["forecasts"][reading.row] for reading in readings]
        tokens, wanted = torch.cat(forecasts, dim=1).to(outputs.device)
        places = places_of(readings)
        # Indexing would copy the logits, and again their gradient.
        is_in_order = torch.equal(places, torch.arange(len(outputs)))
        taught = outputs if is_in_order else outputs[places.to(outputs.device)]
        slope = self.values.head.teacher_slope(taught.detach(), tokens.long(), wanted, weights)
        self._add(0, taught, slope.to(outputs.dtype))

    def _take_fisher(self, logits: torch.Tensor, weights: torch.Tensor) -> None:
        """Pull back random vectors whose covariance is the softmax's Hessian, diag(p) - ppᵀ.

        Sampled tokens would do too, but a rare one has a huge gradient. Random signs don't.
        """
        p = logits.detach().softmax(-1)
        root = p.sqrt()
        for draw in range(self.request["draws"]):
            # Places take overlapping stretches of one run of signs. A further sign for each place
            # keeps them uncorrelated.
            signs = self._signs(sum(p.shape) - 1).to(p.device)
            probe = root * signs.unfold(0, p.shape[1], 1)
            probe -= p * probe.sum(-1, keepdim=True)
            probe *= (self._signs(len(p)).to(p.device) * weights.sqrt())[:, None]
            self._add(draw, logits, probe)

    def _signs(self, count: int) -> torch.Tensor:
        return torch.randn(count, generator=self.noise, device=self.shifts[0].device).sign()

    def _token_weights(self, readings: list[Reading]) -> torch.Tensor:
        weights: list[float] = []
        for reading in readings:
            by_answer = self.request["weights"].get((reading.edit, reading.row))
            weights += [by_answer[reading.answer] if by_answer else 0.0] * len(reading.places)
        return torch.tensor(weights)

    def _add(self, draw: int, values: torch.Tensor, weights: torch.Tensor) -> None:
        if not values.requires_grad:  # a pass of unedited cells
            return
        more_follow = draw + 1 < self.request["draws"]
        found = torch.autograd.grad(
            values, self.shifts, weights, retain_graph=more_follow, materialize_grads=True
        )
        for total, part in zip(self.totals, found, strict=True):
            total[draw] += part
