"""The entry point of `task: attribution`. It checks the recipe and reads the corpus before it imports torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from align.config import with_precision_of
from attribution.config import AttributionRecipe
from attribution.corpus import READS_VERDICTS, read_corpus
from attribution.explained import ExplainedModel
from lmbase.data.splits import check_threshold
from lmbase.jobs import Job
from lmbase.pinning import pinned, pinned_data
from lmbase.runs import LABELS, earlier_run


def prepare(recipe: AttributionRecipe, earlier: Mapping[str, Any]) -> Job:
    recipe = pinned(pinned(recipe, earlier), earlier, "encoder", "encoder_revision")
    may_fine_tune = recipe.method_info.trains_encoder or recipe.subsets
    explained = ExplainedModel(with_precision_of(earlier, recipe) if may_fine_tune else recipe)
    data = pinned_data(explained.corpus_config(), earlier)
    is_first_release = explained.reads_as_first_release or _began_in_first_release(Path(recipe.output))
    raw = read_corpus(data, explained.data_kinds, as_first_release=is_first_release)
    if not explained.trained or data.label_threshold != explained.trained.recipe.data.label_threshold:
        check_threshold(data.label_threshold, [raw.table])

    from attribution.stages import AttributionJob

    return AttributionJob(explained, raw, keeps_linear_head=_distilled_before_kernels(earlier))


def _distilled_before_kernels(earlier: Mapping[str, Any]) -> bool:
    fit = earlier.get("fit", {})
    return earlier.get("method") == "airrep" and fit.get("style") == "distilled" and "head" not in fit


def _began_in_first_release(output: Path) -> bool:
    """Its labels and its index then hold the rows as that release read them."""
    run = earlier_run(output)
    if not run or not (run.status == "finished" or (output / LABELS).exists()):
        return False
    return run.task == "attribution" and not run.record["data"]["train"].get(READS_VERDICTS)
