"""The `trimtab` command. Each command imports what it needs, so that help and mistakes are quick."""

import gc
import json
import os
import signal
import sys
import warnings
from collections.abc import Mapping
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import typer

from lmbase import processes
from lmbase.disk import minding_room
from lmbase.errors import InputError, TrainingError
from lmbase.memory import minding_memory
from trimtab.recipe import bundled
from trimtab.terminal import console, inert, reporting, say
from trimtab.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
Trust = Annotated[
    bool, typer.Option("--trust-remote-code", help="Allow Python code from the model's repository to run.")
]
RecipeName = Annotated[str, typer.Argument(help="A YAML file, or the name of a bundled recipe.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(help="Recipe keys to override, such as train.learning_rate=1e-5.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the results as one JSON object.")]
Page = Annotated[Path | None, typer.Option(help="Also write the results to this .html file.")]
Indexed = Annotated[Path, typer.Argument(help="The folder of a finished attribution run.")]
_COUNT = "N|N%|auto"


def _show_version(asked: bool) -> None:
    if asked:
        print(f"trimtab {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Adapt open language models from one YAML recipe."""


@app.command()
def init(
    file: Annotated[Path, typer.Argument(help="A data file, or a folder of them.")], overrides: Overrides = None
) -> None:
    """Print a first recipe for a data file, with a task that suits its rows and a model that fits this machine."""
    from trimtab.starter.recipe import first_recipe

    print(first_recipe(file, overrides or ()), end="")


@app.command()
def run(recipe: RecipeName, overrides: Overrides = None, as_json: Json = False) -> None:
    """Run a recipe. If it is interrupted, run the same command again to resume."""
    from trimtab import runner

    _exit_on_signals("Stopped. Run the same command again to resume.")
    with redirect_stdout(sys.stderr) if as_json else nullcontext():  # The user's code may print.
        done = runner.run(recipe, overrides)
    if not processes.is_first():
        return
    if as_json:
        print(json.dumps(done.metrics, indent=2))
    else:
        from trimtab.results.runs import show

        show(done)
    _exit_if_failed(done.metrics)


@app.command()
def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to print as the model sees them.")] = 1,
    as_json: Json = False,
) -> None:
    """Check a recipe and its data, and estimate what the run needs, without loading weights."""
    from trimtab.recipe.loading import load_recipe

    settings = load_recipe(recipe, overrides)

    from trimtab.commands import checking
    from trimtab.results.checking import show_check

    with reporting():
        found = checking.check(settings, rows)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        show_check(found)


@app.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(help="Folders of finished runs. The first is the baseline.")],
    answers: Annotated[int, typer.Option(min=0, help="How many prompts to print with each run's answer.")] = 3,
    html: Page = None,
    as_json: Json = False,
    threshold: Annotated[
        list[str] | None,
        typer.Option(help="Exit with code 3 unless this holds, as in 'score not worse'. It can be repeated."),
    ] = None,
) -> None:
    """Compare runs on the same rows, with a 95% confidence interval for each difference."""
    from trimtab.commands import comparing
    from trimtab.report import pages
    from trimtab.report.answers import page_of_comparison
    from trimtab.results.comparison import show_comparison

    pages.check_free(html)
    found = comparing.with_thresholds(comparing.compare(runs), threshold or ())
    if html:
        pages.save(html, page_of_comparison(found))
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        show_comparison(found, answers)
    _exit_if_failed(found)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="The folder of a finished training or prompts run.")],
    to: Annotated[Path, typer.Option(help="A new folder to write the model to.")],
    system: Annotated[str | None, typer.Option(help="A system prompt to build into the chat template.")] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], typer.Option(help="The dtype of the saved weights.")
    ] = "float32",
    gguf: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Also write a GGUF file of this type, such as Q8_0 or Q4_K_M."),
    ] = None,
    llama_cpp: Annotated[
        Path | None, typer.Option(envvar="LLAMA_CPP", help="llama.cpp's source folder, which has its converter.")
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write the adapter alone, without merging it.")
    ] = False,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="STEP", help="Export the checkpoint of this step, not the final model.")
    ] = None,
    trust_remote_code: Trust = False,
) -> None:
    """Export a run for transformers, vLLM, Ollama and llama.cpp, and check that it matches the trained model."""
    from align.export.plan import ExportOptions, plan_export, run_to_export

    options = ExportOptions(dtype, system, adapter, checkpoint, gguf, llama_cpp, trust_remote_code)
    with reporting():
        plan = plan_export(run_to_export(run), to, options)
    _exit_on_signals("Stopped. Nothing was exported.")
    from align.export.writing import export

    with reporting():
        record = export(plan)
    for key, subject in (("verified", "the trained model"), ("against_halo", "the model run with HALO")):
        if key in record:
            say(
                "Compared with {} on {tokens} tokens: the KL is {kl:.2g} per token, logits differ by at most "
                "{largest_logit_gap:.2g}, and the top token is the same {same_top_token:.1%} of the time.".format(
                    subject, **record[key]
                )
            )
    if name := record.get("gguf"):
        say(f"That comparison is of the safetensors weights. {name} was made from them, and was not compared.")
    say(f"The {'adapter' if adapter else 'model'} is in {to}")


@app.command()
def recipes(name: Annotated[str | None, typer.Argument(help="The recipe or file to print.")] = None) -> None:
    """List the bundled recipes, launch files and sample data, or print one to start from."""
    if name is not None:
        print(bundled.text_of(name), end="")
        return
    summaries = bundled.summaries() | bundled.launchers()
    for name, summary in summaries.items():
        print(f"{name:<{max(map(len, summaries))}}  {summary}")
    print(f"\nSample files: {', '.join(bundled.samples())}")


@app.command()
def chat(
    run: Annotated[Path, typer.Argument(help="A finished run, an export, or a model's folder or Hub name.")],
    system: Annotated[str | None, typer.Option(help="A system prompt to use instead of the run's own.")] = None,
    temperature: Annotated[
        float, typer.Option(min=0, help="The sampling temperature. 0 is greedy decoding.")
    ] = 0.0,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The maximum number of tokens in an answer.")] = 256,
    trust_remote_code: Trust = False,
) -> None:
    """Chat with a model, or under the system prompt that a run found. Each line is one message."""
    from trimtab.commands import chat

    chat.chat(run, chat.ChatOptions(system, temperature, max_new_tokens, trust_remote_code))


@app.command()
def explain(
    run: Indexed,
    prompt: Annotated[str | None, typer.Option(help="The prompt that the model was given.")] = None,
    response: Annotated[
        str | None, typer.Option(help="The answer to explain. Default: the model generates one.")
    ] = None,
    instead_of: Annotated[
        str | None, typer.Option(help="The right answer. Rows score by how much more they support the wrong one.")
    ] = None,
    queries: Annotated[
        Path | None, typer.Option(help="A file of prompts and answers to explain, instead of --prompt.")
    ] = None,
    top: Annotated[
        int, typer.Option(min=1, help="How many of the highest and of the lowest scoring rows to show.")
    ] = 5,
    by: Annotated[
        str | None, typer.Option(help="Also sum the scores by this column of the training data.")
    ] = None,
    highlight: Annotated[
        bool | None,
        typer.Option(help="Mark the words that matter in the top rows. Default: for --prompt, unless it is slow."),
    ] = None,
    keep: Annotated[
        str | None, typer.Option(metavar=_COUNT, help="Write only the highest scoring rows to --to.")
    ] = None,
    drop: Annotated[
        str | None, typer.Option(metavar=_COUNT, help="Write all but the highest scoring rows to --to.")
    ] = None,
    to: Annotated[
        Path | None,
        typer.Option(help="A new file for --keep or --drop, as JSONL or in the training data's format."),
    ] = None,
    html: Page = None,
    as_json: Json = False,
    trust_remote_code: Trust = False,
) -> None:
    """Rank the training rows by how much they support an answer."""
    from trimtab.commands import explaining

    asked = explaining.Question(prompt, response, instead_of, queries, top, by, highlight)
    explaining.explain(
        run, asked, explaining.Copy(keep, drop, to), html, as_json=as_json, trusts=trust_remote_code
    )


@app.command()
def audit(
    run: Indexed,
    top: Annotated[
        int | None, typer.Option(min=1, help="How many rows to show. Default: 20, or all of them with --json.")
    ] = None,
    to: Annotated[Path | None, typer.Option(help="Write a cleaned copy of the corpus to this new file.")] = None,
    drop: Annotated[
        str | None,
        typer.Option(
            metavar=_COUNT, help="How many rows the copy leaves out. Default: auto, which is the suspects."
        ),
    ] = None,
    html: Page = None,
    as_json: Json = False,
    trust_remote_code: Trust = False,
) -> None:
    """Rank the training rows that look like flipped preferences, wrong answers or duplicates."""
    from trimtab.commands import explaining

    copy = explaining.Copy(None, "auto" if to and drop is None else drop, to)
    explaining.audit(run, top, copy, html, as_json=as_json, trusts=trust_remote_code)


@app.command()
def index(
    run: Indexed,
    file: Annotated[Path, typer.Argument(help="A new data file, or an indexed file that has gained rows.")],
    trust_remote_code: Trust = False,
) -> None:
    """Add rows to an attribution run's index."""
    from trimtab.commands import explaining

    explaining.add(run, file, trusts=trust_remote_code)


def _exit_if_failed(results: Mapping[str, Any]) -> None:
    from trimtab.results.thresholds import failures

    if failed := failures(results.get("thresholds", ())):
        _exit("\n".join(failed), 3)


def _exit_on_signals(message: str) -> None:
    """SIGTERM would otherwise end the process without any cleaning up."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: _exit(message, 128 + number))


def _exit(message: str, status: int) -> NoReturn:
    console(stderr=True).print(inert(message), soft_wrap=True)
    sys.exit(status)


def main() -> None:
    gc.set_threshold(100_000)  # Importing the libraries creates a million objects, and almost no garbage.
    # Trimtab prints its own version of what transformers would log about a run.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Without the Hub, peft says these at every save. No recipe changes a vocabulary.
    warnings.filterwarnings("ignore", ".*will assume that the vocabulary was not modified")
    warnings.filterwarnings("ignore", "(?s)Unable to fetch remote file.*silently ignoring the lookup")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with minding_room(), minding_memory():
            app(prog_name="trimtab")
    except InputError as error:
        _exit(f"Error: {error}", 2)
    except (TrainingError, OSError) as error:
        _exit(f"Error: {error}", 1)
