import copy
import inspect
import math
from dataclasses import fields, replace

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, TrainingArguments
from trl import DPOConfig, DPOTrainer

from lmbase.data.messages import turn
from lmbase.models import fourbit
from lmbase.scoring.limits import SMALLEST
from lmbase.scoring.scorer import Scorer
from tests.tiny import PAIRS, GradientSpy, distance, make_model, make_tokenizer, plain_logps
from trimtab import BPOConfig, BPOTrainer, InputError, TrainingError

CONVERSATIONS = [
    {key: [turn("user" if key == "prompt" else "assistant", text.strip())] for key, text in pair.items()}
    for pair in PAIRS
]
COMMON = {
    "output_dir": "out",
    "use_cpu": True,
    "bf16": False,
    "max_steps": 3,
    "learning_rate": 0.05,
    "optim": "sgd",
    "max_grad_norm": 0,
    "per_device_train_batch_size": 4,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}


def lora(**options):
    return LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **options)


def build(model=None, rows=PAIRS, classes=(BPOTrainer, BPOConfig), trainer=None, **options):
    spy = GradientSpy()
    built = classes[0](
        make_model() if model is None else model,
        args=classes[1](**COMMON | options),
        train_dataset=Dataset.from_list(rows),
        processing_class=make_tokenizer(),
        callbacks=[spy],
        **(trainer or {}),
    )
    built.gradients = spy.gradients
    return built


def trained(*args, **kwargs):
    trainer = build(*args, **kwargs)
    trainer.train()
    return trainer


def test_it_is_a_dpo_trainer_with_the_same_constructor():
    assert issubclass(BPOTrainer, DPOTrainer)
    assert issubclass(BPOConfig, DPOConfig)
    ours, theirs = (list(inspect.signature(kind).parameters) for kind in (BPOTrainer, DPOTrainer))
    assert ours == [*theirs, "halo_config"]


@pytest.mark.parametrize(
    ("rows", "adapter", "options"),
    [
        (PAIRS, False, {}),
        (PAIRS, True, {}),
        (CONVERSATIONS, False, {"beta": 0.3}),
        (PAIRS, True, {"precompute_ref_log_probs": True}),
        (PAIRS, False, {"max_length": 16, "truncation_mode": "keep_start"}),
        (PAIRS, False, {"ld_alpha": 0.3}),
        (PAIRS, True, {"f_divergence_type": "forward_kl", "learning_rate": 0.005}),
        (PAIRS, True, {"f_divergence_type": "js_divergence"}),
        (PAIRS, True, {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.7}),
    ],
)
def test_logistic_gives_trls_losses_gradients_and_metrics(model_folder, rows, adapter, options):
    ours, theirs = (
        trained(
            str(model_folder),
            rows,
            classes,
            {"peft_config": lora() if adapter else None, "eval_dataset": Dataset.from_list(rows[:4])},
            loss_type="sigmoid",
            eval_strategy="steps",
            eval_steps=3,
            **options,
        )
        for classes in ((BPOTrainer, BPOConfig), (DPOTrainer, DPOConfig))
    )
    assert len(theirs.gradients) == 3
    assert max(map(distance, ours.gradients, theirs.gradients)) < 1e-4
    for our_log, their_log in zip(ours.state.log_history[:-1], theirs.state.log_history[:-1], strict=True):
        timed = ("runtime", "per_second", "preparation_time")
        # At step 1 every margin is zero, and which way rounding tips it is no accuracy.
        skipped = (*timed, "accuracies") if their_log["step"] == 1 else timed
        expected = {name: value for name, value in their_log.items() if not name.endswith(skipped)}
        assert {name: our_log[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_a_given_reference_is_used_as_trl_uses_it():
    ours, theirs = (
        trained(classes=classes, trainer={"ref_model": make_model(seed=1)}, loss_type="sigmoid")
        for classes in ((BPOTrainer, BPOConfig), (DPOTrainer, DPOConfig))
    )
    assert max(map(distance, ours.gradients, theirs.gradients)) < 1e-4


@pytest.mark.parametrize(
    "cut",
    [
        {"token_budget": 1},
        {"token_budget": 60},
        {"packing": "padded", "token_budget": 100},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
        {"activation_checkpointing": True},
    ],
)
def test_a_steps_gradient_does_not_depend_on_how_it_is_cut(cut):
    # Twelve rows in steps of eight: the second step is a short one.
    options = {"per_device_train_batch_size": 8, "sft_weight": 0.5, "lam": 0.5, "learning_rate": 0.01}
    whole, pieces = trained(**options), trained(**options | cut)
    assert max(map(distance, pieces.gradients, whole.gradients)) < 1e-4
    assert pieces.state.log_history[1]["loss"] == pytest.approx(whole.state.log_history[1]["loss"], rel=1e-4)


def test_loss_settings_reach_the_step():
    trainer = build(ratio="simpo", beta=2, simpo_gamma=1, divergence="kliep", label_smoothing=0.2, min_ratio=0)
    row = trainer.train_dataset[0]
    chosen, rejected = (plain_logps(trainer.model, sequence).mean().item() for sequence in row.sequences)
    margin = 2 * (chosen - rejected) - 1
    expected = 0.8 * (math.exp(-margin) - margin) + 0.2 * (math.exp(margin) + margin) - 1 + math.log(2)
    assert trainer.compute_loss(trainer.model, trainer.data_collator([row])).item() == pytest.approx(
        expected, 1e-4
    )


@pytest.mark.parametrize("kind", ["changed in memory", "earlier adapter"])
def test_the_reference_is_the_live_starting_policy_and_stays_put(kind):
    model = (
        make_model()
        if kind == "changed in memory"
        else get_peft_model(make_model(), lora(init_lora_weights=False))
    )
    trainer = build(model, PAIRS[:8])
    model.get_input_embeddings().weight.data *= 1.5
    start = copy.deepcopy(model)
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert trainer.step_zero["margin"] < 1e-5
    assert list(getattr(model, "peft_config", ["default"])) == ["default"]

    unseen = Dataset.from_list(PAIRS[11:])
    chosen = build(rows=PAIRS[11:]).train_dataset[0].sequences[0]
    expected = 0.1 * (plain_logps(model, chosen) - plain_logps(start, chosen)).sum().item()
    assert abs(expected) > 1e-3
    assert trainer.evaluate(unseen)["eval_rewards/chosen"] == pytest.approx(expected, abs=1e-5)


def test_a_second_trainer_finds_the_reference_on_disk(monkeypatch):
    forward, without_gradient = Scorer.forward, []

    def spy(self, *args, **kwargs):
        if self.token_budget != SMALLEST.token_budget:  # Until its probes have run, a scorer has the least.
            without_gradient.append(not torch.is_grad_enabled())
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(Scorer, "forward", spy)
    trained(packing="padded", trainer={"peft_config": lora()})
    assert any(without_gradient)
    without_gradient.clear()
    trained(packing="padded", divergence="lsif", beta=0.01, seed=1)
    assert without_gradient == [False] * len(without_gradient) != []


def test_precomputing_keeps_no_reference_so_later_rows_are_refused():
    trainer = trained(rows=PAIRS[:8], precompute_ref_log_probs=True)
    with pytest.raises(InputError, match="has not scored these rows"):
        trainer.evaluate(Dataset.from_list(PAIRS[8:]))


def test_callbacks_and_named_eval_sets_work():
    held_out = {"a": Dataset.from_list(PAIRS[:3]), "b": Dataset.from_list(CONVERSATIONS[:2])}
    trainer = build(
        trainer={"eval_dataset": held_out},
        max_steps=9,
        eval_strategy="steps",
        save_strategy="steps",
        eval_steps=1,
        save_steps=1,
        load_best_model_at_end=True,
        metric_for_best_model="eval_a_loss",
        greater_is_better=True,  # The loss falls, so the first step is the "best".
    )
    trainer.add_callback(EarlyStoppingCallback(2))
    trainer.train()
    assert trainer.state.global_step == 3
    assert trainer.evaluate()["eval_a_loss"] == pytest.approx(trainer.state.best_metric)


def test_the_largest_micro_batch_is_tried_before_the_first_step():
    rows = [*PAIRS, PAIRS[0] | {"prompt": "tea " * 60}]
    trainer, widths = build(rows=rows, token_budget=40, train_sampling_strategy="sequential"), []
    trainer.model.model.layers[0].register_forward_hook(
        lambda module, inputs, output: widths.append(inputs[0].shape[1]) if torch.is_grad_enabled() else None
    )
    trainer.train()
    assert widths[0] > 60 > max(widths[1:])


def test_the_step_zero_proof_catches_a_policy_that_is_not_its_reference():
    trainer = build(trainer={"eval_dataset": Dataset.from_list(PAIRS)})
    trainer.evaluate()
    trainer.model.lm_head.weight.data *= 2
    with pytest.raises(TrainingError, match="policy and reference differ"):
        trainer.train()


def test_dropout_is_off_by_default_and_does_not_fail_the_proof_when_on():
    assert trained(make_model(attention_dropout=0.5)).state.log_history[0]["loss"] == pytest.approx(math.log(2))
    noisy = trained(make_model(attention_dropout=0.5), disable_dropout=False)
    assert noisy.state.log_history[0]["loss"] != pytest.approx(math.log(2), abs=1e-3)


def test_a_model_in_which_nothing_would_train_is_refused():
    with pytest.raises(InputError, match="No weight requires a gradient"):
        build(make_model().requires_grad_(False))
    unused = make_model().requires_grad_(False)
    unused.spare = torch.nn.Linear(2, 2)
    with pytest.raises(TrainingError, match="No gradient reaches"):
        trained(unused)


def test_a_non_finite_loss_stops_before_the_step_and_names_the_row():
    rows = [*PAIRS[:5], PAIRS[5] | {"chosen": " Z"}, *PAIRS[6:]]
    model = make_model()
    model.get_input_embeddings().weight.data[make_tokenizer().convert_tokens_to_ids("Z")] = math.nan
    trainer = build(
        model, rows, token_budget=1, train_sampling_strategy="sequential", save_strategy="steps", save_steps=1
    )
    with pytest.raises(TrainingError, match=r"loss is not finite after 1 steps, on the rows of lines 6\."):
        trainer.train()
    assert model.lm_head.weight.isfinite().all()


def test_a_resume_from_other_starting_weights_is_refused():
    trained(save_strategy="steps", save_steps=1)
    with pytest.raises(InputError, match="other starting or reference weights"):
        build(make_model(seed=1), max_steps=5).train(resume_from_checkpoint=True)


def test_bf16_passes_the_proof_and_keeps_the_gradients_direction():
    half, full = trained(bf16=True), trained()
    assert 1e-4 < distance(half.gradients[0], full.gradients[0]) < 0.1


# Each is shown to work here, in test_loss_types.py or in test_dropin.py, or is read by DPOTrainer's constructor.
HONOURED = """
    beta label_smoothing ld_alpha f_divergence_type f_alpha_divergence_coef loss_type loss_weights use_weighting
    discopop_tau max_length truncation_mode padding_free precompute_ref_log_probs disable_dropout model_init_kwargs
    trust_remote_code router_aux_loss_coef sync_ref_model ref_model_mixup_alpha ref_model_sync_steps
    dataset_num_proc activation_offloading
"""
NOTED = """
    precompute_ref_batch_size pad_to_multiple_of pad_token auto_find_batch_size label_smoothing_factor
    eval_use_gather_object label_names length_column_name bf16_full_eval fp16_full_eval use_liger_kernel
    liger_kernel_config logging_nan_inf_filter include_num_input_tokens_seen ddp_static_graph ddp_broadcast_buffers
"""


def test_every_option_that_dpo_config_adds_is_honoured_or_noted():
    added = {option.name for option in fields(DPOConfig)} - {option.name for option in fields(TrainingArguments)}
    assert added - set(NOTED.split()) == set(HONOURED.split())


@pytest.mark.parametrize("name", [*NOTED.split(), "ref_model_sync_steps", "discopop_tau", "activation_offloading"])
def test_an_option_without_effect_gets_one_note_and_its_default(name, caplog):
    config = replace(BPOConfig(**{name: 3}))
    assert [message.split(":")[0] for message in caplog.messages] == [f"`{name}` has no effect"]
    assert getattr(config, name) == getattr(BPOConfig(), name)


@pytest.mark.parametrize("name", ["hub_token", "save_on_each_node", "deepspeed", "parallelism_config"])
def test_a_refused_option_is_refused_by_name(name):
    with pytest.raises(InputError, match=f"`{name}` is not supported"):
        BPOConfig(**{name: 3})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": "orpo"}, "not one of sigmoid"),
        ({"loss_type": "sigmoid", "divergence": "sba"}, "each choose the loss"),
        ({"beta": 0}, "`beta`.*greater than 0"),
        ({"lam": -1}, "`lam`"),
        ({"divergence": "logistic", "lam": 0.5}, "`lam` has no effect"),
        ({"simpo_gamma": 2}, "`simpo_gamma` has no effect"),
        ({"truncation_mode": "middle"}, "keep_answer, keep_start"),
        ({"sync_ref_model": True, "precompute_ref_log_probs": True}, "keep no copy"),
        ({"train_sampling_strategy": "group_by_length"}, "without padding"),
        ({"optim": "adalomo"}, "inside a backward pass"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        BPOConfig(**options)


def test_the_defaults_suit_the_hardware_and_survive_a_copy():
    config = replace(BPOConfig(use_cpu=True), beta=0.2)
    assert (config.divergence, config.bf16, config.activation_checkpointing) == ("sba", False, False)
    assert BPOConfig(padding_free=True).packing == "packed"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data_collator": list}, "data_collator"),
        ({"eval_dataset": PAIRS}, "`eval_dataset` must be a `Dataset`.*from_list"),
    ],
)
def test_a_constructor_argument_that_would_be_ignored_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        build(trainer=arguments)


def test_a_qlora_adapter_stays_in_fp32_under_bf16(model_folder):
    base = AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=fourbit.nf4(torch.bfloat16))
    model = get_peft_model(base, lora())
    before = [weight.clone() for weight in model.parameters() if weight.requires_grad]
    after = [weight for weight in build(model, bf16=True).model.parameters() if weight.requires_grad]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
