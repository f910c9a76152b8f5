"""The metrics of training runs and evaluations, by the name under which runs store them, in the order shown."""

import math
from typing import NamedTuple

UNBOUNDED = (-math.inf, math.inf)


class MetricInfo(NamedTuple):
    label: str
    better: int = 0  # 1 if higher is better, -1 if lower is, and 0 if it depends
    is_share: bool = False  # whether it is a proportion
    depends_on: tuple[str, ...] = ()  # what two runs must have in common for their values to be comparable
    span: tuple[float, float] = (0.0, math.inf)  # the values that it can take
    training_label: str = ""  # replaces `label` for a training run, where the metric needs other words
    from_samples: bool = False  # A training run has it only if it writes sample answers.
    on_loss_scale: bool = False  # In a training run, its scale depends on the settings of the loss.
    is_auc: bool = False  # It compares every good answer with every bad one, across rows.

    @property
    def is_relative(self) -> bool:
        """Whether it already compares the model with another, so that 0.5 is a tie."""
        return self.is_share and bool({"reference", "judge"}.intersection(self.depends_on))


_ANSWERS, _ANSWERS_AND_REFERENCE = ("answers",), ("reference", "answers")
METRICS = {
    "reward": MetricInfo("Reward", 1, depends_on=("reward",), span=UNBOUNDED),
    "greedy_reward": MetricInfo("Reward of greedy answers", 1, depends_on=("reward",), span=UNBOUNDED),
    "loss": MetricInfo("Loss per token", -1, depends_on=("tokens",), training_label="Loss", on_loss_scale=True),
    "accuracy": MetricInfo("Preference accuracy", 1, True, _ANSWERS_AND_REFERENCE),
    "shorter_accuracy": MetricInfo("Preference accuracy where chosen is shorter", 1, True, _ANSWERS_AND_REFERENCE),
    "reward_auc": MetricInfo("Reward AUC", 1, True, _ANSWERS_AND_REFERENCE, is_auc=True),
    "margin": MetricInfo("Reward margin", span=UNBOUNDED, on_loss_scale=True),
    "likelihood_accuracy": MetricInfo("Likelihood accuracy", 1, True, _ANSWERS),
    "shorter_likelihood_accuracy": MetricInfo("Likelihood accuracy where chosen is shorter", 1, True, _ANSWERS),
    "likelihood_auc": MetricInfo("Likelihood AUC", 1, True, _ANSWERS, is_auc=True),
    "log_ratio_margin": MetricInfo("Log-ratio margin", depends_on=_ANSWERS_AND_REFERENCE, span=UNBOUNDED),
    "good_log_ratio": MetricInfo("Log-ratio of good answers", depends_on=_ANSWERS_AND_REFERENCE, span=UNBOUNDED),
    "bad_log_ratio": MetricInfo("Log-ratio of bad answers", depends_on=_ANSWERS_AND_REFERENCE, span=UNBOUNDED),
    "good_token_logp": MetricInfo("Log-probability per token, good answers", span=UNBOUNDED),
    "bad_token_logp": MetricInfo("Log-probability per token, bad answers", span=UNBOUNDED),
    "chosen_token_logp": MetricInfo("Log-probability per token, chosen", span=UNBOUNDED),
    "rejected_token_logp": MetricInfo("Log-probability per token, rejected", span=UNBOUNDED),
    "kl": MetricInfo(
        "KL from the reference, per token",
        depends_on=("reference", "tokens", "answers"),
        training_label="KL from the starting model, per token",
    ),
    "drawn_kl": MetricInfo("KL on the model's samples, per answer", depends_on=("reference",)),
    "entropy": MetricInfo("Entropy per token"),
    "self_bleu": MetricInfo("Self-BLEU", span=(0.0, 1.0)),
    "distinct_1": MetricInfo("Distinct-1", span=(0.0, 1.0)),
    "answer_tokens": MetricInfo("Tokens per sample answer", from_samples=True),
    "answer_length": MetricInfo("Characters per answer"),
    "stop_rate": MetricInfo("Answers that end in EOS", is_share=True, from_samples=True),
    "win_rate": MetricInfo("Win rate", 1, True, ("judge",)),
    "controlled_win_rate": MetricInfo("Length-controlled win rate", 1, True, ("judge",)),
    "judge_consistency": MetricInfo("Same verdict in both orders", is_share=True),
    "score": MetricInfo("Score", 1, True, ("tasks",)),
    "unparsed": MetricInfo("Replies with no readable answer", is_share=True),
}
