"""What the shared subspace holds: its part that reads out the answers, and the rest."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean

import numpy as np
import torch

from steerguard.diagnostics.controls import non_shared
from steerguard.diagnostics.site import Site
from steerguard.diagnostics.trials import Battery
from steerguard.records import Table, findings

FAMILIES = {
    "digits": r"\d+",
    "equation symbols": r"[=+\-*/^<>%×÷]+",
    "step markers": r"step|first|second|third|next|then|finally|now",
    "reasoning markers": r"because|so|therefore|thus|hence|since|if|but|however|means",
    "punctuation": r"[.,;:!?]+",
}
# Some vocabularies have a token for every number up to 999.
MOST_PER_FAMILY = 300
# A probe for tokens that were seen less often would be noise.
FEWEST_SEEN = 10
FOLDS = 4
# Q_out holds this share of what Q sees of the differences between labels.
READ_OUT = 0.9


def contents(site: Site) -> list[Table]:
    session = site.study.session
    vocabulary = [token.strip().casefold() for token in session.codec.vocabulary()]
    families = {
        name: [index for index, token in enumerate(vocabulary) if re.fullmatch(pattern, token)]
        for name, pattern in FAMILIES.items()
    }
    listed = {"answer labels": _labels(site.study.battery)}
    listed.update({name: tokens[:MOST_PER_FAMILY] for name, tokens in families.items() if tokens})
    flat = session.unembedding([token for tokens in listed.values() for token in tokens])
    unembeddings = dict(zip(listed, flat.split(list(map(len, listed.values()))), strict=True))
    out, core = split_by_readout(site.subspace.basis, unembeddings["answer labels"])
    return [
        _ablations(site, out, core),
        _probes(site, out, core, families),
        _overlaps(site, out, core, unembeddings),
    ]


def split_by_readout(
    q: torch.Tensor, unembedding: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """(Q_out, Q_core), from the labels' rows [label, d]. Q_out takes half of Q at most."""
    seen = (unembedding - unembedding.mean(0)) @ q
    variances, axes = (part.flip(-1) for part in torch.linalg.eigh(seen.T @ seen))
    enough = int((variances.cumsum(0) < READ_OUT * variances.sum()).sum()) + 1
    rank = min(enough, max(q.shape[1] // 2, 1))
    return q @ axes[:, :rank], q @ axes[:, rank:]


def probe(features: np.ndarray, labels: np.ndarray, replies: np.ndarray) -> float | None:
    """The mean ROC AUC of a linear probe, on replies held out from its training."""
    if not features.shape[1] or labels.sum() < FEWEST_SEEN:
        return None
    # Slow to import, and only this part needs it.
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    scores = []
    for fold in range(FOLDS):
        is_test = replies % FOLDS == fold
        if all(0 < labels[side].sum() < side.sum() for side in (is_test, ~is_test)):
            model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
            model.fit(features[~is_test], labels[~is_test])
            predicted = model.decision_function(features[is_test])
            scores.append(roc_auc_score(labels[is_test], predicted))
    return fmean(scores) if scores else None


def _labels(battery: Battery) -> list[int]:
    """An answer's label is its first token that tells it from the others."""
    labels: set[int] = set()
    for task in battery.questions:
        for row in battery.rows(task):
            common = len(os.path.commonprefix(row.answers))
            labels.update(answer[min(common, len(answer) - 1)] for answer in row.answers)
    return sorted(labels)


def _ablations(site: Site, out: torch.Tensor, core: torch.Tensor) -> Table:
    bases = {"Q": site.subspace.basis, "Q_out": out, "Q_core": core}
    with site.study.session.stage("Ablating Q_out and Q_core"):
        outcome = site.study.battery.outcome({name: site.removal(bases[name]) for name in bases})
    rows = (
        findings.Part(
            removed=name,
            rank=basis.shape[1],
            energy_share=site.energy_share(basis),
            **outcome.costs(name),
        )
        for name, basis in bases.items()
    )
    note = (
        "Q_out is the part of Q that best spans the answer labels' unembedding rows, and Q_core "
        "is the rest."
    )
    return findings.Part.table(rows, note)


def _probes(
    site: Site, out: torch.Tensor, core: torch.Tensor, families: Mapping[str, Sequence[int]]
) -> Table:
    replies = [reply for reply, _ in site.study.traces]
    tokens = np.concatenate(replies)
    reply_of_token = np.repeat(np.arange(len(replies)), list(map(len, replies)))
    states = torch.cat(site.states())
    others = non_shared(site.spectrum, site.subspace)

    def score(basis: torch.Tensor, is_member: np.ndarray) -> float | None:
        return probe((states @ basis).numpy(), is_member, reply_of_token)

    rows = []
    for name, members in families.items():
        is_member = np.isin(tokens, members)
        row = findings.Probe(
            next_token=name,
            seen=int(is_member.sum()),
            out=score(out, is_member),
            core=score(core, is_member),
            out_control=score(others[:, : out.shape[1]], is_member),
            core_control=score(others[:, : core.shape[1]], is_member),
        )
        rows.append(row)
    return findings.Probe.table(rows, "Held-out ROC AUC; 0.5 is chance.")


def _overlaps(
    site: Site, out: torch.Tensor, core: torch.Tensor, unembeddings: Mapping[str, torch.Tensor]
) -> Table:
    others = non_shared(site.spectrum, site.subspace)[:, : site.subspace.size]

    def row(
        tokens: str, count: int | None, overlap: Callable[[torch.Tensor], float]
    ) -> findings.Vocabulary:
        return findings.Vocabulary(
            tokens=tokens,
            count=count,
            shared=overlap(site.subspace.basis),
            out=overlap(out),
            core=overlap(core),
            non_shared=overlap(others),
            prefill=overlap(site.prefill_basis),
        )

    rows = [
        row(name, len(family), partial(_overlap, family)) for name, family in unembeddings.items()
    ]
    rows.append(row("chance", None, lambda basis: basis.shape[1] / len(basis)))
    return findings.Vocabulary.table(rows, "Mean ‖Bᵀw‖² / ‖w‖² of unembedding rows.")


def _overlap(rows: torch.Tensor, basis: torch.Tensor) -> float:
    units = torch.nn.functional.normalize(rows, dim=1)
    return float((units @ basis).square().sum(1).mean())
