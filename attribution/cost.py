"""Estimates how long a run takes, from its FLOPs and this machine's measured speed at matrix products.

A forward pass takes two FLOPs per weight per token. A backward pass takes as many for the activations' gradients,
and as many again for the weights' gradients.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from attribution.corpus import plain_text
from attribution.encoder import pretrained
from attribution.encoder.inputs import MAX_TOKENS
from attribution.encoder.training import STEP_QUERIES, STEP_SUBSETS, layers_used
from attribution.setup import AttributionSetup
from lmbase.data.rows import Row, sequences_of
from lmbase.devices import inference_place
from lmbase.models.loading import skeleton
from lmbase.scoring.footprint import shape_of
from quant.timing import sample, seconds

# The share of the time that matrix products take in a small model.
_EFFICIENCY = 0.6
_TIMED_GPU_SIZE, _SAMPLED_ROWS = 4096, 200
_CHARACTERS_PER_TOKEN, _FRAMING_TOKENS = 4, 8
StageCost = tuple[str, float]  # a stage's description, and its FLOPs


def estimate_stages(setup: AttributionSetup) -> list[dict[str, Any]]:
    if not (parts := [*_model_stages(setup), *_encoder_stages(setup)]):
        return []
    device, dtype = inference_place()
    matrix = sample(size := 1024 if device.type == "cpu" else _TIMED_GPU_SIZE, size, device).to(dtype)
    rate = _EFFICIENCY * 2 * size**3 / seconds(lambda: matrix @ matrix.T, device)
    return [{"what": part, "seconds": round(count / rate, 1)} for part, count in parts]


def _model_stages(setup: AttributionSetup) -> Iterator[StageCost]:
    if not setup.needs_model:
        return
    shape, rows = shape_of(skeleton(setup.model)), setup.corpus.rows

    def forward(rows: Sequence[Row]) -> int:
        return sum(2 * (shape.body * len(s.context) + shape.head * s.count) for s in sequences_of(rows))

    def fine_tune(rows: Sequence[Row]) -> float:
        train = setup.training.recipe.train
        step = min(train.per_device_train_batch_size * train.gradient_accumulation_steps, len(rows))
        passes = train.max_steps * step / len(rows) if train.max_steps else train.num_train_epochs
        return passes * (2 if setup.recipe.lora else 3) * forward(rows)

    if setup.fine_tunes and (missing := setup.labeller.missing):
        queries = setup.labeller.queries
        part = f"{len(missing):,} fine-tunes on {setup.plan.size:,} rows, each scored on {len(queries):,} queries"
        yield part, len(missing) * (fine_tune(missing[0]) + forward(queries))
    if setup.distils:
        yield "the teacher's fine-tune", fine_tune(setup.teacher_rows)
    if numbers := list(rows) if setup.recipe.reads_gradients else setup.distilled_rows if setup.distils else []:
        yield f"the gradients of {len(numbers):,} rows, unless cached", 2 * forward([rows[n] for n in numbers])


def _encoder_stages(setup: AttributionSetup) -> Iterator[StageCost]:
    recipe, corpus = setup.recipe, setup.corpus
    if not recipe.method_info.uses_encoder:
        return
    config = pretrained.load_config(setup.encoder)
    depth = config.num_hidden_layers
    layers = layers_used(recipe.fit, depth) if setup.trains_encoder else depth
    lengths = (
        len("".join(plain_text(answer))) / _CHARACTERS_PER_TOKEN for answer in setup.sampled_answers(_SAMPLED_ROWS)
    )
    tokens = sum(min(length + _FRAMING_TOKENS, MAX_TOKENS) for length in lengths) / min(
        len(corpus.rows), _SAMPLED_ROWS
    )
    per_row = 2 * 12 * layers * config.hidden_size**2 * tokens
    if setup.trains_encoder and recipe.fit.trains_base and recipe.subsets:
        plan = setup.plan
        members = min(min(len(plan.with_role("train")), STEP_SUBSETS) * plan.size, len(plan.pool))
        step = 4 * per_row * (members + min(len(plan.queries), STEP_QUERIES))
        yield f"the encoder's {recipe.fit.max_steps:,} steps, unless it stops early", recipe.fit.max_steps * step
    yield f"encoding {len(corpus.rows):,} rows", per_row * len(corpus.rows)
