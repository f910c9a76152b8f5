"""A training recipe's data and model, which are found and checked before torch is imported."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from align.config import TrainingRecipe, with_precision_of
from align.objectives.table import objective_of
from lmbase.data.cache.storage import SourceToTokenize
from lmbase.data.splits import DEFAULT_EVAL_LIMIT, open_sources
from lmbase.models.hub import ModelSource, locate_model
from lmbase.pinning import FIRST_TRIAL, pinned, pinned_data
from lmbase.runs import earlier_run, has_first_defaults


class TrainingInputs(NamedTuple):
    recipe: TrainingRecipe
    source: ModelSource
    data: dict[str, SourceToTokenize]
    limit_eval: bool  # as in `render_splits`
    names_date: bool  # whether `data.template_date` is the user's, and not pinned by an earlier run


def resolve(recipe: TrainingRecipe, earlier: Mapping[str, Any]) -> TrainingInputs:
    run = earlier_run(Path(recipe.output))
    run = run if run and (run.status == "finished" or any(run.path.glob("checkpoints/*"))) else None
    if run:
        is_first_release = has_first_defaults(run.record.get("paths", {}))
    else:  # All the trials of a sweep read their rows alike. Only later releases store this key.
        settings = earlier.get(FIRST_TRIAL, {}).get("train")
        is_first_release = bool(settings) and "load_best_model_at_end" not in settings
    data = pinned_data(recipe.data, earlier)
    sources = open_sources(data, objective_of(recipe).data_kind, as_first_release=is_first_release)
    revision = pinned(recipe, earlier).revision
    source = locate_model(recipe.model, revision, trust_remote_code=recipe.trust_remote_code)
    source = replace(source, has_first_defaults=True) if is_first_release else source
    if run:  # It keeps its held-out rows.
        limit_eval = earlier.get("data", {}).get("eval_limit") == DEFAULT_EVAL_LIMIT
    else:
        limit_eval = not is_first_release and "eval_fraction" not in recipe.data.model_fields_set
    resolved = with_precision_of(earlier, recipe).model_copy(update={"data": data})
    return TrainingInputs(resolved, source, sources, limit_eval, bool(recipe.data.template_date))
