import itertools
import math

import numpy as np
import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from align.arguments import SFTArguments
from align.objectives.groups import Group, answer_to
from align.objectives.online import GroupSampling, Online, OnlineLossConfig, advantages, are_equal
from align.online import symptoms
from align.online.sampling import Rewarded
from align.online.trainer import OnlineTrainer
from lmbase.data.messages import Text
from lmbase.data.records import Record
from lmbase.data.templates import Template
from lmbase.generation import Completion
from lmbase.rewards.reward import Reward
from lmbase.rewards.rollouts import Rollout
from lmbase.scoring.scorer import Scorer
from tests.test_align.test_bpo import COMMON
from tests.test_align.test_kto import load
from tests.tiny import PAIRS, GradientSpy, distance, make_tokenizer, plain_logps

PROMPTS, N, TOKENS = [pair["prompt"] for pair in PAIRS[:3]], 4, 6
ONE_STEP = COMMON | {"max_steps": 1, "lr_scheduler_type": "constant", "learning_rate": 0.3}


def mean_id(completions, completion_ids, **_):
    """It does not score some answers."""
    return [None if ids[0] % 5 == 0 else sum(ids) / len(ids) / 100 for ids in completion_ids]


def group_of(text, n=N):
    ids = np.array(make_tokenizer().encode(text), np.int32)
    rollout = Rollout(Record(1, {"prompt": text}), Text(text, ("?",)), None, "")
    return Group(1, tuple(answer_to(ids, [at] * TOKENS) for at in range(n)), rollout=rollout, targets=np.zeros(n))


def weights_of(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad])


def trained(model, loss, *, temperature=1.0, reward=mean_id, **options):
    # A tenth of all tokens end an answer, so that the answers differ in length.
    model.generation_config.eos_token_id = [1, *range(100, 140)]
    trainer = OnlineTrainer(
        model,
        SFTArguments(**ONE_STEP | options),
        objective=Online(OnlineLossConfig(**loss)),
        train_dataset=list(map(group_of, PROMPTS)),
        callbacks=[spy := GradientSpy()],
        reward=Reward(reward),
        sampling=GroupSampling(n=N, temperature=temperature, max_new_tokens=TOKENS),
        template=Template(make_tokenizer()),
        cache=None,
    )
    trainer.train()
    return trainer, spy.gradients


@pytest.mark.parametrize(
    ("adapter", "temperature", "loss"),
    [
        (True, 1.0, {}),
        (False, 0.7, {"beta": 0.3, "num_iterations": 3, "epsilon": 0.05, "epsilon_high": 0.1}),
        # At the default epsilon one ratio is within 1e-5 of the bound, so rounding would decide its clipping.
        (True, 1.3, {"beta": 0.5, "num_iterations": 2, "scale_rewards": "batch", "epsilon": 0.25}),
        (False, 1.0, {"scale_rewards": "none"}),
    ],
)
def test_grpo_gives_trls_gradient_weights_and_metrics_on_the_same_completions(
    model_folder, monkeypatch, adapter, temperature, loss
):
    start, updates = weights_of(load(model_folder, adapter)), loss.get("num_iterations", 1)
    ours, [gradient] = trained(load(model_folder, adapter), {"method": "grpo"} | loss, temperature=temperature)
    written = {
        tuple(prompt.prompt.tolist()): iter([answer.ids + answer.stop for answer in own.completions])
        for prompt, own in ours.latest
    }
    rewards = np.stack([own.rewards for _, own in ours.latest])
    assert np.isnan(rewards).any()
    assert len({len(a.ids) for _, own in ours.latest for a in own.completions}) > 2

    def generate(self, prompt_ids, *_, **__):
        return [next(written[tuple(ids)]) for ids in prompt_ids], None, None

    monkeypatch.setattr(GRPOTrainer, "_generate_single_turn", generate)
    options = ONE_STEP | loss | {"max_steps": updates, "per_device_train_batch_size": N * len(PROMPTS)}
    theirs = GRPOTrainer(
        load(model_folder, adapter),
        mean_id,
        GRPOConfig(num_generations=N, temperature=temperature, max_completion_length=TOKENS, **options),
        Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=make_tokenizer(),
        callbacks=[spy := GradientSpy()],
    )
    theirs.train()
    assert distance(gradient, spy.gradients[-1]) < 1e-4
    assert distance(weights_of(ours.model) - start, weights_of(theirs.model) - start) < 1e-4
    logged, expected = ours.state.log_history[0], theirs.state.log_history[:updates]
    for name in ("reward", "reward_std", "rewards/mean_id/mean", "completions/mean_length"):
        assert logged[name] == pytest.approx(expected[0][name], rel=1e-4)
    for name in ["loss", "entropy"] + ["kl", "clip_ratio/region_mean"] * (updates > 1):
        assert logged[name] == pytest.approx(np.mean([entry[name] for entry in expected]), rel=1e-3, abs=1e-6)
    assert updates == 1 or logged["clip_ratio/region_mean"] > 0


def test_bpo_gives_the_gradient_of_the_soft_loss_written_plainly(model_folder):
    settings = {"beta": 0.4, "divergence": "logistic", "num_iterations": 2}
    trainer, [gradient] = trained(load(model_folder, True), settings)
    model, reference = load(model_folder, True), load(model_folder, True)
    rewards = [own.rewards[~np.isnan(own.rewards)] for _, own in trainer.latest]
    temperature = float(f"{0.5 * np.mean([own.var(ddof=1) for own in rewards if len(own) > 1]) ** 0.5:.3g}")
    optimizer = torch.optim.SGD(model.parameters(), ONE_STEP["learning_rate"])
    for _ in range(2):
        optimizer.zero_grad()
        for prompt, own in trainer.latest:
            sequences = own.in_group(prompt, None).sequences
            ratios = [(plain_logps(model, s) - plain_logps(reference, s).detach()).sum() for s in sequences]
            scored = [pair for pair in zip(own.rewards, ratios, strict=True) if not math.isnan(pair[0])]
            for (r, d), (other_r, other_d) in itertools.permutations(scored, 2):
                label = 1 / (1 + math.exp((other_r - r) / temperature))
                loss = -label * torch.nn.functional.logsigmoid(0.4 * (d - other_d)) / math.comb(len(scored), 2)
                (loss / len(PROMPTS)).backward(retain_graph=True)
        optimizer.step()
    assert distance(gradient, torch.cat([w.grad.flatten() for w in model.parameters() if w.requires_grad])) < 1e-4
    assert trainer.state.log_history[0]["score_temperature"] == pytest.approx(temperature)


@pytest.mark.parametrize("method", ["bpo", "grpo"])
def test_a_group_that_is_split_or_runs_out_of_memory_gives_the_same_gradient(model_folder, monkeypatch, method):
    loss, widest, call = {"method": method, "beta": 0.3, "num_iterations": 2}, [], Scorer.__call__
    whole, expected = trained(load(model_folder, True), loss, temperature=0.8)

    def watched(self, sequences, *args, **kwargs):
        if torch.is_grad_enabled() and self.temperature != 1:
            widest.append(len(sequences))
            if len(widest) == 3:
                raise torch.OutOfMemoryError
        return call(self, sequences, *args, **kwargs)

    monkeypatch.setattr(Scorer, "__call__", watched)
    split, found = trained(load(model_folder, True), loss, temperature=0.8, token_budget=40)
    assert split.scorer.token_budget < 40
    assert max(widest[3:]) < N
    assert distance(found[0], expected[0]) < 1e-4
    for name in ("loss", "kl", "entropy"):
        assert split.state.log_history[0][name] == pytest.approx(whole.state.log_history[0][name], rel=1e-3)


@pytest.mark.parametrize("divergence", ["sba", "logistic"])
def test_bpo_converges_on_the_reference_tilted_by_the_reward(divergence):
    """A policy over four answers, trained on its own samples."""
    rewards, reference = np.array([0.0, 0.2, 0.2, 0.5]), torch.tensor([0.4, 0.3, 0.2, 0.1]).log()
    objective = Online(OnlineLossConfig(beta=0.5, score_temperature=0.5, divergence=divergence))
    logits, prompt = reference.clone().requires_grad_(), group_of("a", 6)
    optimizer, generator = torch.optim.SGD([logits], 2.0), torch.Generator().manual_seed(0)
    for _ in range(150):
        drawn = torch.multinomial(logits.softmax(0), 6, True, generator=generator)
        [targets] = objective.targets(rewards[drawn][None], {})
        group = Group(1, prompt.answers, rollout=prompt.rollout, targets=targets)
        optimizer.zero_grad()
        objective.losses([group], logits.log_softmax(0)[drawn, None], reference[drawn, None]).rows.sum().backward()
        optimizer.step()
    expected = (reference + torch.tensor(rewards) / (0.5 * 0.5)).softmax(0)
    assert logits.softmax(0).tolist() == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_the_unit_of_the_reward_does_not_change_what_bpo_learns(seed):
    generator, objective = np.random.default_rng(seed), Online(OnlineLossConfig())
    rewards = np.where(generator.random((4, 5)) < 0.2, np.nan, generator.integers(3, size=(4, 5)))
    scaled = rewards * 10.0 ** generator.integers(-6, 7) + generator.integers(9)
    assert objective.targets(scaled, {}) == pytest.approx(objective.targets(rewards, {}), abs=1e-6)


def test_groups_without_two_different_rewards_teach_no_preference():
    rewards = np.array([[np.nan] * 3, [np.nan, 2.0, np.nan], [0.1 + 0.2, 0.3, 0.3], [0.0, 0.0, 0.0]])
    assert are_equal(rewards).all()
    assert not are_equal(np.array([[0, 1e-9]])).any()
    assert advantages(rewards, "group") == pytest.approx(np.zeros((4, 3)), abs=1e-9)
    targets = Online(OnlineLossConfig()).targets(rewards, saved := {})
    assert not saved
    assert not targets[:2].any()
    assert targets[2:] == pytest.approx(np.stack([(1 - np.eye(3)) / 6] * 2))


def statistics(texts, reward, *, stops=True):
    answers = [Completion(text, list(map(ord, text)), [1] * stops) for text in texts]
    groups = [Rewarded(answers[at::2], np.array([reward, reward + 1.0]), {}) for at in (0, 1)]
    return symptoms.statistics_of(groups) | {"loss": 0.0, "step": 20}


@pytest.mark.parametrize(
    ("later", "words"),
    [
        (statistics(["abababababab", "cdcdcdcdcdcd", "efefefefefef", "ghghghghghgh"], 1), "repeats"),
        (statistics(["", "", "one", "two"], 1), "50% of the answers are empty"),
        (statistics(["yes"] * 4, 1), "100% of the answers are one and the same"),
        (statistics(["one", "two", "six", "ten"], 1, stops=False), "max_new_tokens"),
        (statistics(["yes", "no", "yes", "no"], 1), None),
        (statistics(["yes"] * 4, -1), None),
    ],
)
def test_a_reward_that_rises_while_the_answers_degenerate_is_a_warning(later, words):
    first = statistics(["tea", "rain", "boats", "maps"], 0)
    found = list(symptoms.of_log([first] * 10 + [later] * 10).values())
    assert [words in warning for warning in found] == [True] * bool(words)


def logged(rewards_of_steps, **settings):
    objective, saved, history = Online(OnlineLossConfig(**settings)), {}, []
    for step, rewards in enumerate(np.array(rewards_of_steps, np.float64), 1):
        objective.targets(rewards, saved)
        groups = [Rewarded([Completion(str(at), [at], [1]) for at in range(len(own))], own, {}) for own in rewards]
        entry = symptoms.statistics_of(groups) | objective.label_metrics(rewards, saved)
        history.append(entry | {"loss": 0.0, "step": step})
    return history


PLAIN, OUTLIER, LEARNT = [[0, 1], [1, 0]], [[0, 1], [-1000, 0]], [[1, 0.999], [0.998, 1]]


@pytest.mark.parametrize(
    ("history", "warns"),
    [
        (logged([OUTLIER] + [PLAIN] * 9), True),
        (logged([PLAIN] * 30 + [OUTLIER] + [PLAIN] * 9), True),
        (logged([PLAIN] * 10, score_temperature=5), True),
        (logged([OUTLIER] + [PLAIN] * 9, score_temperature=0.5), False),
        (logged([OUTLIER] + [PLAIN] * 9, method="grpo"), False),
        (logged([PLAIN] * 10 + [LEARNT] * 30), False),
    ],
)
def test_a_score_temperature_that_flattens_most_groups_is_a_warning(history, warns):
    assert list(symptoms.of_log(history)) == ["near_ties"] * warns


def test_a_constant_reward_is_noticed_despite_rounding_and_rare_logging():
    [entry] = logged([[[0.1] * 4] * 3])
    assert entry["reward_std"] > 0
    assert "constant, at 0.1," in symptoms.of_log([entry | {"step": 50}])["constant"]
    assert "equal rewards" in symptoms.of_log(logged([[[0, 0], [1, 1]]] * 5))["constant"]
