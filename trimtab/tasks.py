"""The one table of tasks, which the recipe loader, the runner, the terminal, the report and pipelines all read.

To add a task, add one entry to `TASKS`. A training objective needs none: each one in `OBJECTIVES` is a task.

Loading a recipe reads this table, and must stay fast. So only the recipe classes are imported here. Each function
is given as `module:name`, and is imported when it is first called.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from align.evaluation.config import EvaluateRecipe
from align.generate.config import GenerateRecipe
from align.objectives.table import OBJECTIVES
from attribution.config import AttributionRecipe, AuditRecipe, SelectRecipe
from lmbase.errors import InputError
from lmbase.jobs import Job
from lmbase.metrics.thresholds import Measured
from lmbase.runs import (
    ALL_NOTES,
    ENCODER,
    GENERATIONS,
    LABELS,
    MERGED_BASE,
    ROW_RESULTS,
    SYSTEM_PROMPT,
    SYSTEM_PROMPT_DIFF,
    WINNER,
    Run,
)
from lmbase.section import Recipe
from prompts.config import PromptsRecipe
from trimtab.recipe.yaml_text import Key
from trimtab.workflows.config import PipelineRecipe, SweepRecipe


class Product(StrEnum):
    """What a later stage of a pipeline can take from a run, with `stage:NAME`. The values appear in messages."""

    MODEL = "a model"
    SYSTEM_PROMPT = "a system prompt"
    ROWS = "data rows"
    INDEX = "an attribution index"


class TaskEntry(NamedTuple):
    recipe_class: type[Recipe]
    prepare: Callable[[Any, Mapping[str, Any]], Job]  # See `Job` for its arguments.
    show: Callable[[Run], None]  # prints a finished run's results
    report: Callable[[Run], Any]  # returns the `ReportBody` of a finished run
    # For each product, what replaces `stage:NAME`, given the finished run and the key that holds the link.
    products: Mapping[Product, Callable[[Run, Key], Any]] = {}
    is_workflow: bool = False  # It runs other recipes, and `prepare` returns a `Workflow`.
    # Given the stored recipe, the names that it writes in its folder. A user's file there is refused early.
    results: Callable[[Mapping[str, Any]], Sequence[str]] = lambda recipe: ()
    # Given the run's folder and its metrics, what `thresholds` test.
    measured: Callable[[Path, Mapping[str, Any]], Iterable[Measured]] = lambda folder, metrics: ()


def lazy(name: str) -> Callable[..., Any]:
    return lambda *arguments: resolve_name(name)(*arguments)


def run_folder(run: Run, key: Key) -> str:
    return str(run.path)


def _training_rows(run: Run, key: Key) -> Any:
    if (source := run.record["recipe"]["data"].get("eval" if "eval" in key else "train")) is None:
        raise InputError(
            f"{run.path} has no `data.eval`, because it split its held-out rows from `data.train`. "
            "Give a file in place of the `stage:` link."
        )
    return source


def _training_results(recipe: Mapping[str, Any]) -> list[str]:
    merged = [MERGED_BASE] if recipe.get("lora", {}).get("fresh") else []
    return ["model", ROW_RESULTS, "trained_prompts.txt", ALL_NOTES, *merged]


def _prompt_results(recipe: Mapping[str, Any]) -> list[str]:
    diff = [SYSTEM_PROMPT_DIFF] if recipe["search"]["rounds"] else []
    return [SYSTEM_PROMPT, *diff, ROW_RESULTS, "user_prompts.json", "lineage.jsonl", "answers.jsonl"]


def _selected_rows(run: Run, key: Key) -> Any:
    rows = run.metrics["file"]
    return str(run.path / rows) if isinstance(rows, str) else rows


TASKS = {
    "prompts": TaskEntry(
        PromptsRecipe,
        lazy("prompts.job:prepare"),
        lazy("trimtab.results.prompts:show_prompt_results"),
        lazy("trimtab.report.prompts:prompts_report"),
        {Product.SYSTEM_PROMPT: lambda run, key: run.system_prompt},
        results=_prompt_results,
        measured=lazy("trimtab.results.thresholds:of_prompts"),
    ),
    "attribution": TaskEntry(
        AttributionRecipe,
        lazy("attribution.job:prepare"),
        lazy("trimtab.results.attribution:show_attribution_results"),
        lazy("trimtab.report.bodies:attribution_report"),
        {Product.INDEX: run_folder},
        results=lambda recipe: (ENCODER, *[LABELS, "queries.json"] * ("labels" in recipe)),
    ),
    "select": TaskEntry(
        SelectRecipe,
        lazy("attribution.index.selection:prepare"),
        lazy("trimtab.results.selection:show_selection_results"),
        lazy("trimtab.report.bodies:selection_report"),
        {Product.ROWS: _selected_rows},
        results=lambda recipe: ("rows",),
    ),
    "audit": TaskEntry(
        AuditRecipe,
        lazy("attribution.audit.job:prepare"),
        lazy("trimtab.results.audit:show_audit_results"),
        lazy("trimtab.report.audit:audit_report"),
        {Product.ROWS: _selected_rows},
        results=lambda recipe: ("rows",),
    ),
    "evaluate": TaskEntry(
        EvaluateRecipe,
        lazy("align.evaluation.job:prepare"),
        lazy("trimtab.results.evaluation:show_evaluation_results"),
        lazy("trimtab.report.bodies:evaluation_report"),
        results=lambda recipe: (ROW_RESULTS,),
        measured=lazy("trimtab.results.thresholds:of_evaluation"),
    ),
    "generate": TaskEntry(
        GenerateRecipe,
        lazy("align.generate.job:GenerationJob"),
        lazy("trimtab.results.generation:show_generation_results"),
        lazy("trimtab.report.generation:generation_report"),
        {Product.ROWS: lambda run, key: str(run.path / GENERATIONS)},
        results=lambda recipe: (GENERATIONS, ALL_NOTES),
    ),
    "pipeline": TaskEntry(
        PipelineRecipe,
        lazy("trimtab.workflows.pipeline:Pipeline"),
        lazy("trimtab.results.runs:show_pipeline_results"),
        lazy("trimtab.report.workflows:pipeline_report"),
        is_workflow=True,
    ),
    "sweep": TaskEntry(
        SweepRecipe,
        lazy("trimtab.workflows.sweep:Sweep"),
        lazy("trimtab.results.sweep:show_sweep_results"),
        lazy("trimtab.report.workflows:sweep_report"),
        is_workflow=True,
        results=lambda recipe: (WINNER,),
        measured=lazy("trimtab.results.thresholds:of_sweep"),
    ),
}


def all_tasks() -> dict[str, TaskEntry]:
    """Both tables are read on each call, so that entries added from outside are included."""
    training = {
        name: TaskEntry(
            objective.recipe_class,
            lazy(objective.preparation),
            lazy("trimtab.results.training:show_training_results"),
            lazy(
                "trimtab.report."
                + ("online:online_report" if objective.samples_answers else "bodies:training_report")
            ),
            {Product.MODEL: run_folder, Product.ROWS: _training_rows},
            results=_training_results,
            measured=lazy("trimtab.results.thresholds:of_training"),
        )
        for name, objective in OBJECTIVES.items()
    }
    return training | TASKS


def recipe_classes() -> dict[str, type[Recipe]]:
    return {name: task.recipe_class for name, task in all_tasks().items()}
