import re

import pytest
import safetensors.torch
import torch

from evals.planted import sea_rows
from steerguard import InputError, SteerGuard, load_task
from steerguard.candidates.autoencoder import train_sae
from steerguard.engine.text import Codec
from tests import oracle, planted, tiny

ROWS = planted.rows()
SELECT = [row for row, item in zip(ROWS, load_task(ROWS).items, strict=True) if not item.confirms]


def answer_states(guard, prompt, answer, layer):
    ids = guard.tokenizer(f"<u>{prompt}\n<a>")["input_ids"]
    return oracle.states(
        guard.model, guard.tokenizer(f"<u>{prompt}\n<a>{answer}")["input_ids"], layer
    )[len(ids) - 1 :]


def test_caa_is_the_mean_difference_of_plainly_hooked_states(guard):
    pool = {vector.name: vector for vector in guard.build(ROWS, [2, 1])}
    pairs = [
        [answer_states(guard, row["prompt"], row[side], 2)[1:] for side in ("chosen", "rejected")]
        for row in SELECT
    ]
    for name, read in (
        ("caa-L2", lambda states: states.mean(0)),
        ("caa-last-L2", lambda states: states[-1]),
    ):
        expected = torch.stack([read(a) - read(b) for a, b in pairs]).mean(0)
        torch.testing.assert_close(pool[name][2], expected, atol=1e-3, rtol=1e-3)
    assert len({vector.digest for vector in pool.values()}) == 8


def test_caa_weighs_both_directions_of_a_label_pair_equally(guard):
    rows = [{"prompt": row["prompt"], "chosen": "Yes", "rejected": "No"} for row in ROWS]
    rows[::4] = [{**row, "chosen": "No", "rejected": "Yes"} for row in rows[::4]]
    sides = {"Yes": [], "No": []}
    for row in (
        row for row, item in zip(rows, load_task(rows).items, strict=True) if not item.confirms
    ):
        a, b = (
            answer_states(guard, row["prompt"], row[side], 1)[-1] for side in ("chosen", "rejected")
        )
        sides[row["chosen"]].append(a - b)
    expected = sum(torch.stack(own).mean(0) for own in sides.values()) / 2
    torch.testing.assert_close(guard.build(rows, [1])[0][1], expected, atol=1e-3, rtol=1e-3)


def test_swapping_the_pair_labels_flips_the_sign(guard):
    swapped = [{**row, "chosen": row["rejected"], "rejected": row["chosen"]} for row in ROWS]
    torch.testing.assert_close(
        guard.build(swapped, [1])[0][1], -guard.build(ROWS, [1])[0][1], atol=1e-4, rtol=1e-4
    )


def test_answers_that_the_model_cant_tell_apart_are_an_error_and_no_empty_pool(talker):
    with pytest.raises(InputError, match="every direction came out as zero"):
        talker.build(sea_rows(), [0])


def test_an_instruction_vector_is_the_state_with_it_minus_without(guard):
    prompts = [row["prompt"] for row in SELECT[:12]]
    pool = {vector.name: vector for vector in guard.build(prompts, [2], instruction="be kind")}
    gaps = [
        answer_states(guard, f"be kind\n\n{prompt}", "", 2)[0]
        - answer_states(guard, prompt, "", 2)[0]
        for prompt in prompts
    ]
    torch.testing.assert_close(
        pool["instruction-phrasing1-L2"][2], torch.stack(gaps).mean(0), atol=1e-3, rtol=1e-3
    )
    assert {"instruction-L2", "instruction-generated-L2"} < pool.keys()


@pytest.mark.parametrize("seed", [0, 1, 12345])
def test_build_never_reads_a_confirm_question(guard, monkeypatch, seed):
    rows = [
        {
            "question": f"secret{n}end",
            "choices": {"text": [f"a{n}", "b"], "label": ["A", "B"]},
            "answerKey": "AB"[n % 2],
        }
        for n in range(60)
    ]
    read, encode = set(), Codec._encode
    monkeypatch.setattr(
        Codec, "_encode", lambda self, text, chat: read.add(text) or encode(self, text, chat)
    )
    guard.build(rows, [1], ["caa", "instruction", "sae"], "be kind", seed=seed)
    seen = set(re.findall(r"secret\d+end", " ".join(read)))
    assert seen == {item.prompt.text for item in load_task(rows).items if not item.confirms}
    assert len(seen) < 45


def test_a_trained_sae_recovers_planted_features_and_says_how_well():
    generator = torch.Generator().manual_seed(0)
    features = torch.nn.functional.normalize(torch.randn(12, 32, generator=generator), dim=1)
    states = ((torch.rand(3000, 12, generator=generator) < 0.15) * 5.0) @ features + 3
    sae = train_sae(states, 1, seed=0)
    assert (
        int(
            re.search(
                r"(\d+)% of held-out variance explained, \d+ of 32 features dead", sae.origin
            )[1]
        )
        >= 90
    )
    assert (features @ sae.decoder.T).amax(1).median() > 0.8


def test_sae_features_are_chosen_by_the_task_by_index_or_all(guard, tmp_path):
    decoder, encoder = torch.eye(tiny.WIDTH)[:6], 1e-3 * torch.eye(tiny.WIDTH)[:6]
    encoder[4] = guard.build(ROWS, [2])[0][2]
    (tmp_path / "layers.2").mkdir()
    tensors = {
        "W_dec": decoder,
        "encoder.weight": encoder,
        "encoder.bias": torch.zeros(6),
        "b_dec": torch.zeros(tiny.WIDTH),
    }
    safetensors.torch.save_file(tensors, tmp_path / "layers.2" / "sae.safetensors")
    (tmp_path / "layers.2" / "cfg.json").write_text('{"k": 6}')
    names = {
        how: [v.name for v in guard.build(ROWS, sae=tmp_path, features=how, count=1)]
        for how in (None, (5, 0), "all")
    }
    assert (names[None], names[5, 0], len(names["all"])) == (["sae4-L2"], ["sae5-L2", "sae0-L2"], 6)
    with pytest.raises(InputError, match="no feature 6"):
        guard.build(ROWS, sae=tmp_path, features=[6])


def test_the_wording_with_the_best_unsteered_accuracy_is_chosen():
    from steerguard.evaluation.rows import settle_wording

    model, tokenizer = tiny.model(), tiny.tokenizer()
    session = SteerGuard((model, tokenizer))._session()
    rows = [
        {
            "question": f"what {n}",
            "choices": {"text": ["a", f"{n}" * 30][:: (-1) ** n], "label": ["A", "B"]},
            "answerKey": "AB"[n % 2],
        }
        for n in range(60)
    ]
    # The short answer is always right, which any model prefers as text, and none can tell by
    # letter.
    assert settle_wording(session, load_task(rows)).wording == "text"
    assert settle_wording(
        session, load_task([{**row, "answerKey": "BA"[n % 2]} for n, row in enumerate(rows)])
    ).wording in ("letter", "option")
