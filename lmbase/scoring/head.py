"""From hidden states to log-probabilities, a chunk at a time, so that full logits never exist."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lmbase.scoring import streaming

_FINISHES = ("logit_scale", "logits_scaling", "final_logit_softcapping")


class Predictions(NamedTuple):
    """Of a sequence's scored tokens. Hidden states are kept where they can be, as logits are far larger."""

    states: Tensor
    to_logits: Callable[[Tensor], Tensor]


def projection(model: Any, *, copy: bool = False) -> Callable[[Tensor], Tensor]:
    """It holds on to the head, and not to the model. With `copy`, training does not change it."""
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    if copy and any(weight.requires_grad for weight in head.parameters()):
        head = deepcopy(head)
    return lambda hidden: _finish(head(hidden), config)


def tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits.float() / temperature


def token_scores(logits: Tensor, targets: Tensor, describe: bool, squares: bool = False) -> Tensor:
    """[tokens, 1]: the log-probability. With `describe`, and then `squares`, the rest of `Scores`, detached."""
    logits = logits.float()
    log_probs = logits.log_softmax(-1)
    scores = log_probs.gather(-1, targets[:, None])
    if not describe:
        return scores
    with torch.no_grad():
        entropy = -log_probs.exp().mul_(log_probs).nansum(-1)
        is_top = scores[:, 0] >= log_probs.amax(-1)
        of_squares = [log_probs.mul(2).exp_().sum(-1).log()] if squares else []
        details = torch.stack([entropy, logits.mean(-1), is_top, *of_squares], dim=1)
    return torch.cat([scores, details], dim=1)


def head_scores(
    model: Any,
    hidden: Tensor,
    targets: Tensor,
    describe: bool,
    logit_chunk: int,
    squares: bool = False,
    temperature: float = 1.0,
) -> Tensor:
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    if streaming.serves(head, hidden) and not any(getattr(config, name, None) for name in _FINISHES):
        return streaming.scores(head.weight, tempered(hidden, temperature), targets, describe, squares)

    def score(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = tempered(projection(model)(hidden), temperature)
        return token_scores(logits, targets.to(logits.device), describe, squares)

    def run(hidden: Tensor, targets: Tensor) -> Tensor:
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in head.parameters()):
            recomputed: Tensor = checkpoint(score, hidden, targets, use_reentrant=False)
            return recomputed
        return _linearized(score, hidden, targets) if hidden.requires_grad else score(hidden, targets)

    rows = max(logit_chunk // config.vocab_size, 1)
    chunks = -(-len(targets) // rows)
    return torch.cat(list(map(run, hidden.tensor_split(chunks), targets.tensor_split(chunks))))


def _linearized(score: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
    """For a frozen head: the same values and gradients, with neither logits kept nor recomputed.

    A token's log-probability depends on its own hidden state alone, so one backward pass, made now while
    the logits exist, gives every token's gradient. The loss, whatever it is, only scales those.
    """
    point = hidden.detach().requires_grad_()
    scores = score(point, targets)
    (slope,) = torch.autograd.grad(scores[:, 0].sum(), point)
    zero = ((hidden - hidden.detach()).float() * slope).sum(-1, keepdim=True).to(scores.device)
    scores = scores.detach()
    return torch.cat([scores[:, :1] + zero, scores[:, 1:]], dim=1)


def _finish(logits: Tensor, config: Any) -> Tensor:
    """What model classes do after the projection. The parity probe catches one that does something else."""
    scale, divisor, cap = (getattr(config, name, None) for name in _FINISHES)
    if scale:  # Cohere
        logits = logits * scale
    if divisor:  # Granite
        logits = logits / divisor
    if cap:  # Gemma
        logits = (logits / cap).tanh() * cap
    return logits
