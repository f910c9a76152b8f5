"""`trimtab chat`: a conversation with a run's model, prompted as in training, or under a run's system prompt."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from lmbase import runs
from lmbase.chat.config import ChatModelConfig
from lmbase.chat.opening import open_model
from lmbase.chat.requests import Reply, Request, Sampling
from lmbase.data.messages import Turns, turn
from lmbase.errors import quoted
from lmbase.models.hub import locate_model
from lmbase.runs import Run
from lmbase.tasks.slots import fill_system
from lmbase.tasks.system_prompts import stored_values
from trimtab.terminal import console, inert


class ChatOptions(NamedTuple):
    system: str | None
    temperature: float
    max_new_tokens: int
    trust_remote_code: bool


def chat(folder: Path, options: ChatOptions) -> None:
    if export := runs.export_record(folder):
        _with_model(folder.absolute(), options, has_turns=export.get("has_turns", True))
    elif _is_other_model(folder):
        _with_model(folder, options, has_turns=True)
    elif (run := Run(folder)).task == "prompts":
        _under_prompt(run, options)
    else:
        _ = run.model_path  # It refuses a run that has not finished, or that made no model.
        _with_model(folder.absolute(), options, has_turns=runs.has_turns(run))


def _is_other_model(path: Path) -> bool:
    """A model's folder or Hub name. If the folder `runs` exists, `runs/name` is a mistyped run."""
    is_on_hub = len(path.parts) == 2 and not path.parent.exists()
    return is_on_hub or ((path / "config.json").is_file() and not runs.run_of_model(str(path)))


def _with_model(folder: Path, options: ChatOptions, *, has_turns: bool) -> None:
    runs.check_system(options.system, is_chat_model=has_turns)
    source = locate_model(folder.as_posix(), trust_remote_code=options.trust_remote_code)

    from transformers import TextStreamer

    from lmbase.data.templates import Template
    from lmbase.devices import inference_place
    from lmbase.generation import Sampler
    from lmbase.models.loading import load_model, load_tokenizer
    from lmbase.scoring.scorer import Scorer

    class Printer(TextStreamer):
        is_at_start = True

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            text = text.lstrip() if self.is_at_start else text
            self.is_at_start &= not text
            print(inert(text), end="\n" if stream_end else "", flush=True)

    model, template = load_model(source, *inference_place(), source.quant), Template(load_tokenizer(source))
    sampler = Sampler(Scorer(model, packing="padded"), template, source.name)

    def answer(turns: Turns) -> Reply:
        ids = template.encode_chat(turns) if has_turns else template.encode(template.opening(turns[-1]["content"]))
        printer = Printer(template.tokenizer, skip_prompt=True, skip_special_tokens=True)
        [written] = sampler.generate(
            [ids], options.max_new_tokens, temperature=options.temperature, streamer=printer
        )
        return Reply(written.text, not written.stopped, len(ids), len(written.ids))

    _converse(answer, options.system)


def _under_prompt(run: Run, options: ChatOptions) -> None:
    system = _filled_prompt(run) if options.system is None else options.system
    config = ChatModelConfig.model_validate(run.record["recipe"]["model"])
    model = open_model(config.model_copy(update={"trust_remote_code": options.trust_remote_code}))
    model.check([])

    def answer(turns: Turns) -> Reply:
        [(_, reply)] = model.reply([Request(turns)], Sampling(options.max_new_tokens, options.temperature))
        print(inert(reply.spoken), flush=True)
        return reply

    _converse(answer, system)


def _filled_prompt(run: Run) -> str:
    variables, of_row = stored_values(run)
    if values := variables | of_row:
        listed = ", ".join(f"{{{name}}} is {quoted(text, 60)}" for name, text in values.items())
        origin = " and ".join(["the run's `variables`"] * bool(variables) + ["its first row"] * bool(of_row))
        note = f"The placeholders are filled from {origin}: {listed}. For another system prompt, add --system."
        console(stderr=True).print(inert(note), style="dim", markup=False)
    return fill_system(run.system_prompt, values)


def _converse(answer: Callable[[Turns], Reply], system: str | None) -> None:
    history = opening = [turn("system", system)] if system else []
    for words in _typed():
        if words == "/new":
            history = opening
            continue
        asked = [*history, turn("user", words)]
        reply = answer(asked)
        history = [*asked, turn("assistant", reply.spoken)]
        if reply.cut_off:
            length = f"{reply.reply_tokens} tokens" if reply.reply_tokens else "the token limit"
            console(stderr=True).print(f"(truncated at {length})", style="dim")


def _typed() -> Iterator[str]:
    """Each line that is not blank, from the keyboard or a pipe."""
    notes = console(stderr=True)
    if sys.stdin.isatty():
        notes.print("Type /new to start a new conversation, or Ctrl-D to quit.", style="dim")
    while True:
        try:
            words = (notes.input("> ") if sys.stdin.isatty() else input()).strip()
        except EOFError:
            return
        if words:
            yield words
