"""Any finished run on the terminal."""

from collections.abc import Callable

from lmbase.runs import Run
from trimtab.results import attribution, evaluation, prompts, selection, sweep, tuning
from trimtab.terminal import console, inert


def show(run: Run) -> None:
    _SHOWS[run.task](run)
    console().print(inert(f"The report is {run.report_path}"), soft_wrap=True)


def _show_stages(run: Run) -> None:
    for name in run.record["recipe"]["stages"]:
        stage = Run(run.path / name)
        console().rule(f"{name} ({stage.task})", align="left")
        _SHOWS[stage.task](stage)
        console().print()


_SHOWS: dict[str, Callable[[Run], None]] = {
    "sft": tuning.show_tuning_results,
    "bpo": tuning.show_tuning_results,
    "prompts": prompts.show_prompt_results,
    "attribution": attribution.show_attribution_results,
    "select": selection.show_selection_results,
    "evaluate": evaluation.show_evaluation_results,
    "pipeline": _show_stages,
    "sweep": sweep.show_sweep_results,
}
