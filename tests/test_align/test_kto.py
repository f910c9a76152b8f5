from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from transformers import AutoModelForCausalLM, set_seed
from trl import KTOConfig, KTOTrainer

from align.arguments import SFTArguments
from align.kl_baseline import MismatchedRows
from align.objectives.kto import KTO, KTOLossConfig
from align.training.trainer import PackedTrainer
from lmbase.data.messages import Text
from lmbase.data.rendering import Renderer
from lmbase.data.rows import Answer, Row
from lmbase.data.templates import Template
from lmbase.scoring.scorer import Scorer
from tests import tiny
from tests.test_align.test_bpo import COMMON, lora
from tests.tiny import PAIRS, GradientSpy, distance, make_tokenizer

THUMBS = tiny.THUMBS[:8]
ONE_STEP = COMMON | {"per_device_train_batch_size": len(THUMBS), "learning_rate": 0.5}


def rendered(thumbs=THUMBS):
    renderer = Renderer(Template(make_tokenizer()), None, verbatim=True)
    examples = (Text(row["prompt"], (row["completion"],), labels=(row["label"],)) for row in thumbs)
    return [renderer.render(line, example)[0] for line, example in enumerate(examples, 1)]


def load(folder, adapter):
    model = AutoModelForCausalLM.from_pretrained(folder)
    set_seed(0)
    return get_peft_model(model, lora()) if adapter else model


def trained(folder, loss, *, adapter=True, rows=None, precomputes=False, **options):
    arguments, spy = SFTArguments(**ONE_STEP | options), GradientSpy()
    arguments.precompute_ref_log_probs = precomputes
    trainer = PackedTrainer(
        load(folder, adapter),
        arguments,
        objective=KTO(KTOLossConfig(**loss)),
        train_dataset=rows or rendered(),
        callbacks=[spy],
    )
    trainer.train()
    return spy.gradients, trainer.state.log_history[:-1]


def test_the_losses_of_a_good_and_a_bad_answer_are_those_derived_by_hand():
    objective = KTO(KTOLossConfig())
    objective.baseline = torch.tensor(0.5)
    rows = [Row(1, (Answer((None,), label),)) for label in (True, False)]
    found = objective.losses(rows, [torch.tensor([-1.0]), torch.tensor([-2.0, -4.0])], [torch.tensor([-3.0])] * 2)
    assert found.rows.tolist() == pytest.approx([0.462570, 0.413382], abs=1e-6)


@pytest.mark.parametrize(
    ("adapter", "loss"),
    [
        (True, {}),
        (False, {"beta": 0.05, "desirable_weight": 0.7, "undesirable_weight": 1.9}),
        (True, {"loss_type": "apo_zero_unpaired"}),
    ],
)
def test_it_gives_trls_losses_gradients_and_metrics(model_folder, adapter, loss):
    rate = {} if adapter else {"learning_rate": 0.05}
    gradients, logs = trained(model_folder, loss, adapter=adapter, **rate)
    spy = GradientSpy()
    theirs = KTOTrainer(
        load(model_folder, adapter),
        args=KTOConfig(**ONE_STEP | loss | rate),
        train_dataset=Dataset.from_list(THUMBS),
        processing_class=make_tokenizer(),
        callbacks=[spy],
    )
    theirs.train()
    assert len(gradients) == 3
    assert max(map(distance, gradients, spy.gradients)) < 1e-4
    for ours, expected in zip(logs, theirs.state.log_history[:-1], strict=True):
        assert {name: ours.get(name, 0) for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert "loss_type" in loss or logs[-1]["kl"] > 0.5


@pytest.mark.parametrize(
    "cut",
    [
        {"token_budget": 1},
        {"token_budget": 60, "packing": "padded"},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
        {"precomputes": True},
        {"stability_groups": 2},
    ],
)
def test_the_gradient_does_not_depend_on_how_a_step_is_cut(model_folder, cut):
    step = {"per_device_train_batch_size": 4, "max_steps": 4}
    whole, logs = trained(model_folder, {}, **step)
    assert max(entry["kl"] for entry in logs) > 0.1
    assert max(map(distance, trained(model_folder, {}, **step | cut)[0], whole)) < 1e-4


@pytest.mark.parametrize("with_gradients", [False, True], ids=["baseline", "loss"])
def test_running_out_of_memory_in_either_pass_leaves_the_gradient(model_folder, monkeypatch, with_gradients):
    whole, score, failed = trained(model_folder, {})[0], Scorer.__call__, []

    def fail_once(scorer, sequences, *args, **kwargs):
        has_moved = any(weight.any() for name, weight in scorer.named_parameters() if "lora_B" in name)
        if has_moved and torch.is_grad_enabled() == with_gradients and not failed:
            failed.append(sequences)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return score(scorer, sequences, *args, **kwargs)

    monkeypatch.setattr(Scorer, "__call__", fail_once)
    assert max(map(distance, trained(model_folder, {})[0], whole)) < 1e-4
    assert failed


def test_a_pair_in_one_row_counts_as_its_two_answers(model_folder):
    good, bad = (
        rendered([{"prompt": pair["prompt"], "completion": pair[side], "label": label} for pair in PAIRS[:4]])
        for side, label in (("chosen", True), ("rejected", False))
    )
    paired = [
        replace(first, answers=first.answers + second.answers) for first, second in zip(good, bad, strict=True)
    ]
    loss = {"loss_type": "apo_zero_unpaired", "undesirable_weight": 2.0}
    ours, twin = (trained(model_folder, loss, rows=rows)[0] for rows in (paired, good + bad))
    assert max(map(distance, ours, twin)) < 1e-4


def test_by_default_the_good_answers_together_weigh_as_much_as_the_bad():
    settings = KTO(KTOLossConfig()).fitted_to(rendered()).settings
    assert (6 * settings.desirable_weight, 2 * settings.undesirable_weight) == pytest.approx((4, 4))
    given = KTO(KTOLossConfig(undesirable_weight=2.0))
    assert given.fitted_to(rendered()).settings == given.settings


def test_each_answer_is_mismatched_once_with_another_rows_prompt_and_cut_to_the_limit():
    rows = rendered([{"prompt": f"Say {n}.", "completion": f" {n} {n}", "label": True} for n in range(7)])
    answers = [row.sequences[0].ids[len(row.prompt) :].tolist() for row in rows]
    lent = []
    for own, row in zip(answers, MismatchedRows(rows, 3, None), strict=True):
        [sequence] = row.mismatched
        assert np.array_equal(sequence.prompt, row.prompt)
        lent.append(sequence.ids[sequence.loss_mask].tolist())
        assert lent[-1] != own
    assert sorted(lent) == sorted(answers)
    limit = len(rows[0].prompt) + 1
    assert {row.mismatched[0].count for row in MismatchedRows(rows, 3, limit)} == {1}
