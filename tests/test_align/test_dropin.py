"""What a script that was written for TRL's `DPOTrainer` expects, apart from the losses."""

import itertools
import os

import numpy as np
import pytest
import torch
from datasets import Dataset, DatasetDict, IterableDataset
from peft import get_peft_model

import trimtab
from align.dropin import preparing
from tests.test_align.test_bpo import COMMON, CONVERSATIONS, build, lora, trained
from tests.test_align.test_loss_types import BOTH
from tests.tiny import PAIRS, RATED, GradientSpy, distance, make_model, make_tokenizer
from trimtab import BPOConfig, BPOTrainer, InputError


def both(model_folder, rows=PAIRS, trainer=None, **options):
    return [build(str(model_folder), rows, classes, trainer, loss_type="sigmoid", **options) for classes in BOTH]


@pytest.mark.parametrize("rows", [PAIRS, CONVERSATIONS], ids=["standard", "conversational"])
def test_the_rows_have_trls_columns(model_folder, rows):
    numbered = [row | {"id": at} for at, row in enumerate(rows)]
    ours, theirs = (trainer.train_dataset for trainer in both(model_folder, numbered))
    assert set(ours.column_names) == set(theirs.column_names)
    for name in ("id", "prompt", "prompt_ids", "chosen_ids", "rejected_ids"):
        assert ours[name] == list(theirs[name]) == ours[:99][name]
        assert ours[3][name] == theirs[3][name] == ours.select([3])[0][name]


def test_a_selection_of_the_rows_can_take_their_place():
    trainer = build(max_steps=1)
    trainer.train_dataset = trainer.train_dataset.select(range(4))
    trainer.train()
    assert distance(trainer.gradients[0], trained(rows=PAIRS[:4], max_steps=1).gradients[0]) < 1e-5


def test_another_trainers_rows_keep_their_soft_labels(caplog):
    first, spy = trained(rows=RATED, pairs="all", max_steps=1), GradientSpy()
    given = {"train_dataset": first.train_dataset, "processing_class": make_tokenizer(), "callbacks": [spy]}
    BPOTrainer(make_model(), args=first.args, **given).train()
    assert distance(spy.gradients[0], first.gradients[0]) < 1e-5
    assert caplog.text.count("at a score temperature of") == 2


def test_dataset_num_proc_tokenizes_in_other_processes_to_the_same_rows(monkeypatch, tmp_path):
    rows, render = [*PAIRS, PAIRS[0] | {"rejected": PAIRS[0]["chosen"]}], preparing.render_records
    expected = build(rows=rows).train_dataset

    def noted(*arguments):
        (tmp_path / f"{os.getpid()}.pid").touch()
        return render(*arguments)

    monkeypatch.setattr("lmbase.data.cache.tokenizing._MIN_PARALLEL_ROWS", 1)
    monkeypatch.setattr(preparing, "render_records", noted)
    found = build(rows=rows, dataset_num_proc=2).train_dataset
    assert (len(found), found.to_list()) == (12, expected.to_list())
    assert {int(file.stem) for file in tmp_path.glob("*.pid")} - {os.getpid()}


def test_an_endless_stream_trains_as_its_first_usable_rows_do_in_their_order():
    unusable = PAIRS[0] | {"rejected": PAIRS[0]["chosen"]}
    stream = IterableDataset.from_generator(lambda: itertools.chain([unusable], itertools.cycle(PAIRS)))
    given = {"train_dataset": stream, "processing_class": make_tokenizer(), "callbacks": [spy := GradientSpy()]}
    BPOTrainer(make_model(), args=BPOConfig(**COMMON), **given).train()
    assert max(map(distance, spy.gradients, trained(train_sampling_strategy="sequential").gradients)) < 1e-5
    with pytest.raises(InputError, match="Set `max_steps`"):
        BPOTrainer(make_model(), args=BPOConfig(use_cpu=True), **given)


def test_all_splits_at_once_are_a_type_error_as_in_trl():
    with pytest.raises(TypeError, match="Pass one split"):
        BPOTrainer(make_model(), train_dataset=DatasetDict(train=Dataset.from_list(PAIRS)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.7},
        {"truncation_mode": "keep_end", "max_length": 16},
    ],
    ids=["sync", "keep_end"],
)
def test_an_option_gives_trls_gradients_and_closing_log(model_folder, options):
    ours, theirs = both(model_folder, logging_steps=2, **options)
    ours.train(), theirs.train()
    assert max(map(distance, ours.gradients, theirs.gradients)) < 1e-4
    for name in ("train_loss", "rewards/margins", "rewards/chosen", "logps/rejected", "num_tokens"):
        assert ours.state.log_history[-1][name] == pytest.approx(theirs.state.log_history[-1][name], 1e-3)


def test_a_synced_reference_is_resumed_and_needs_all_weights():
    options = {"sync_ref_model": True, "ref_model_sync_steps": 1, "save_strategy": "steps", "save_steps": 2}
    unbroken, resumed = trained(**options), build(**options)
    resumed.train("out/checkpoint-2")
    assert distance(resumed.gradients[0], unbroken.gradients[2]) < 1e-5
    with pytest.raises(InputError, match="averages the weights"):
        build(trainer={"peft_config": lora()}, **options)
    with pytest.raises(InputError, match="averages the weights"):
        build(trainer={"ref_model": get_peft_model(make_model(), lora())}, **options)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_compute_metrics_gets_trls_logits_and_labels(model_folder):
    seen = []
    given = {
        "eval_dataset": Dataset.from_list(PAIRS[:4]),
        "compute_metrics": lambda own: seen.append(own) or {"own": 2},
    }
    ours, theirs = (trainer.evaluate() for trainer in both(model_folder, trainer=given))
    assert (ours["eval_own"], ours["eval_loss"]) == pytest.approx((2, theirs["eval_loss"]))
    assert len(seen[0].predictions) == 8  # accelerate cuts TRL's last batch down to the number of pairs.
    np.testing.assert_array_equal(seen[0].label_ids[:4], seen[1].label_ids)
    np.testing.assert_allclose(seen[0].predictions[:4], seen[1].predictions, atol=1e-4)


@pytest.mark.parametrize("adapter", [False, True])
def test_a_precomputed_reference_scores_new_rows_while_it_can(adapter):
    given, rows = {"peft_config": lora() if adapter else None}, Dataset.from_list(PAIRS[8:])
    trainer = build(rows=PAIRS[:8], trainer=given, precompute_ref_log_probs=True)
    if not adapter:
        trainer.evaluate(rows)
    trainer.train()
    found = trainer.evaluate(rows)["eval_loss"]
    assert found == pytest.approx(trained(rows=PAIRS[:8], trainer=given).evaluate(rows)["eval_loss"], 1e-4)


def test_the_references_log_probabilities_are_trls(model_folder):
    ours, theirs = (
        torch.stack(own.compute_ref_log_probs(own.ref_model, own.data_collator(list(own.train_dataset))))
        for own in both(model_folder, ld_alpha=0.5)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)


def test_a_mixture_balances_its_experts_by_default_and_says_so_in_the_closing_log():
    trainer = trained(make_model("mixtral"), max_steps=1, logging_steps=10)
    assert trainer.aux_loss_enabled
    assert trainer.state.log_history[-1]["aux_loss"] > 1
    assert not build().aux_loss_enabled


def test_a_subclass_is_told_that_its_loss_is_not_called(caplog):
    class Own(BPOTrainer):
        def compute_loss(self, *args, **kwargs):
            raise NotImplementedError

    build(classes=(Own, BPOConfig))
    assert "Own overrides `compute_loss`" in caplog.text


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"use_liger_kernel": True}, "has no effect"), ({"sync_ref_model": True}, "only for `BPOTrainer`")],
)
def test_a_recipe_stays_strict_about_what_a_script_may_pass(recipe, extra, message):
    with pytest.raises(InputError, match=message):
        trimtab.run(recipe, {"train.extra": extra})
