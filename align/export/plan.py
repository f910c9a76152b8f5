"""What `trimtab export` is asked to write, checked before torch is imported."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from align.export.gguf import GgufPlan, plan_gguf
from align.export.staging import check_free
from lmbase.errors import InputError
from lmbase.models.hub import ModelSource, halo_of, locate_model, locate_weights
from lmbase.runs import Run, check_system, export_record, has_turns, is_run
from lmbase.tasks.slots import fill_system
from lmbase.tasks.system_prompts import stored_values
from quant.config import HaloConfig

log = logging.getLogger(__name__)


class ExportOptions(NamedTuple):
    dtype: str = "float32"
    system: str | None = None
    adapter: bool = False
    checkpoint: str | None = None
    gguf: str | None = None
    llama_cpp: Path | None = None
    trust_remote_code: bool = False


class ExportPlan(NamedTuple):
    run: Run
    source: ModelSource
    to: Path
    dtype: str
    system: str | None
    halo: HaloConfig | None  # the settings that it was trained with
    has_turns: bool
    is_adapter: bool
    step: int | None  # of the chosen checkpoint
    gguf: GgufPlan | None


def run_to_export(folder: Path) -> Run:
    """A run's `model` folder stands for the run."""
    if export_record(folder):
        raise InputError(f"{folder} is an export already. Export its run again, with the options that you want.")
    if folder.parent.name == "checkpoints" and is_run(run := folder.parent.parent):
        raise InputError(
            f"{folder} is a checkpoint. Name its run: `trimtab export {run} --checkpoint {folder.name}`."
        )
    return Run(
        folder.parent if folder.name == "model" and is_run(folder.parent) and not is_run(folder) else folder
    )


def plan_export(run: Run, to: Path, options: ExportOptions) -> ExportPlan:
    """A `prompts` run exports its model with the system prompt that it found."""
    check_free(to)
    system, trusts, halo, step = options.system, options.trust_remote_code, None, None
    if to.suffix.lower() in (".gguf", ".safetensors"):
        raise InputError(f"--to takes a folder, not {to.name}. For a GGUF file in that folder, add --gguf Q8_0.")
    if system and re.fullmatch(r"\S+\.(txt|md)", system):
        raise InputError(f'--system takes the prompt itself, not a file. Write --system "$(cat {system})".')
    if options.checkpoint is not None:
        step = _step(run, options.checkpoint)
        source = locate_weights(run, run.path / "checkpoints" / f"checkpoint-{step}", trust_remote_code=trusts)
        halo = halo_of(run)
    elif run.task == "prompts":
        model = run.record["recipe"]["model"]
        if "base_url" in model:
            raise InputError(
                f"The model of {run.path} is served, so it cannot be exported. Use the run's system_prompt.txt."
            )
        system = _fixed_prompt(run) if system is None else system
        source = locate_model(model["name"], model.get("revision"), trust_remote_code=trusts)
    else:
        source, halo = locate_model(str(run.path.absolute()), trust_remote_code=trusts), halo_of(run)
    if options.adapter and not source.base:
        raise InputError(f"--adapter needs a run with `lora`, and {run.path} has no adapter. Remove it.")
    if options.adapter and (options.gguf or options.dtype != "float32"):
        raise InputError(f"--{'gguf' if options.gguf else 'dtype'} is for a merged model. Remove it or --adapter.")
    gguf = None if options.gguf is None else plan_gguf(options.gguf, options.llama_cpp)
    check_system(system, is_chat_model=(turns := has_turns(run)))
    return ExportPlan(run, source, to, options.dtype, system or None, halo, turns, options.adapter, step, gguf)


def _fixed_prompt(run: Run) -> str:
    """An exported model has one system prompt, and nothing that would fill a placeholder."""
    variables, of_row = stored_values(run)
    for name in of_row:
        raise InputError(
            f"The system prompt of {run.path} has {{{name}}}, which each row fills, so it cannot be built into a "
            'model. Give a filled copy of its system_prompt.txt with --system, or export without one: --system "".'
        )
    if variables:
        log.info(f"The system prompt's placeholders are filled from the run's `variables`: {', '.join(variables)}")
    return fill_system(run.system_prompt, variables)


def _step(run: Run, named: str) -> int:
    """The trainer writes a checkpoint's state last, so one without it is incomplete."""
    numbers = (state.parent.name.split("-", 1)[1] for state in run.path.glob("checkpoints/*-*/trainer_state.json"))
    steps = sorted(int(number) for number in numbers if number.isdecimal())
    if (number := Path(named).name.removeprefix("checkpoint-")) in map(str, steps):
        return int(number)
    kept = f"Its saved steps are: {', '.join(map(str, steps))}." if steps else "It has none."
    raise InputError(
        f"{run.path} has no checkpoint {named}. {kept} `train.save_steps` and `train.save_total_limit` decide "
        "which ones a run keeps."
    )
