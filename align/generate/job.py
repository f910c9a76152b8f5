"""The `generate` task: each batch of rows is sampled, scored and then written.

Every reply goes to the reply cache as soon as it ends. So after a kill, or an error in the reward, nothing that
was generated is generated again.
"""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from align.generate.config import GenerateRecipe, PromptData
from align.generate.output import GenerationsFile, row_of, rows_in
from align.generate.prompts import PromptRow, PromptSource
from align.generate.summary import summarize
from lmbase import cards
from lmbase.chat.budget import Budget
from lmbase.chat.calls import Caller, open_replies
from lmbase.chat.config import ChatModelConfig, as_section
from lmbase.chat.credentials import without_secrets
from lmbase.chat.notes import by_reason
from lmbase.chat.opening import open_model
from lmbase.chat.requests import ChatModel, Reply, Request, Sampling
from lmbase.data.messages import turn
from lmbase.data.rendering import PromptRenderer
from lmbase.data.rows import PROMPTS
from lmbase.data.tables import TableSchema
from lmbase.errors import InputError
from lmbase.jobs import Job
from lmbase.models.hub import locate_model
from lmbase.pinning import pinned, pinned_data
from lmbase.progress import Progress
from lmbase.rewards.reward import Reward
from lmbase.rewards.rollouts import RewardScores
from lmbase.runs import ALL_NOTES, REPLIES, RunWriter, export_record, has_turns, run_of_model
from lmbase.tasks.slots import placeholders

log = logging.getLogger(__name__)
# Samples in a batch. The first is small, so that a mistake in the reward shows at once.
_FIRST_BATCH, _LARGEST_BATCH, _REQUESTS_PER_CONNECTION = 16, 512, 16
_STUB_SCORE = 1e9  # Any threshold lies between this and its negative.


class GenerationJob(Job):
    """Creating one reads and renders every row, but loads no weights and sends no requests."""

    def __init__(self, recipe: GenerateRecipe, earlier: Mapping[str, Any]) -> None:
        self.recipe, data = recipe, pinned_data(recipe.data, earlier)
        schema = TableSchema.read(
            data.prompts, data.limit, data.columns, (PROMPTS,), prompt_template=data.prompt_template
        )
        self.reward = Reward(recipe.reward, earlier) if recipe.reward else None
        self.config = pinned(as_section(recipe.model), earlier.get("model"), "name")
        self.model, renderer = _open(recipe, self.config, data)
        judges = self.reward.judges if self.reward else {}
        self.budget = Budget(recipe.budget, {"model": (self.model, self.config)} | judges)
        self.verbatim = bool(renderer and renderer.verbatim)
        for written in placeholders(recipe.system_prompt or "")[:1]:
            log.warning(f"`generate` fills no placeholders, so {written} in `system_prompt` is sent as plain text")
        self.prompts = PromptSource(data, schema, renderer, recipe.system_prompt)
        self.prompts.scan(self.reward.check if self.reward else None)
        used = {
            "model": self.config.model_copy(update={"revision": self.model.revision}),
            "data": data.model_copy(update={"template_date": renderer and renderer.template.day}),
            "reward": None,
        }
        stored = recipe.model_copy(update=used).model_dump(exclude_none=True)
        self.stored_recipe = dict(
            without_secrets(stored | ({"reward": self.reward.stored} if self.reward else {}))
        )
        self.data_record, self.model_fingerprint = {"prompts": self.prompts.as_json()}, self.model.fingerprint
        self.extra_record = self.reward.record if self.reward else {}

    def begin(self) -> None:
        self.model.check([])
        if self.config.base_url:
            log.info(f"Sending requests to {self.config.destination}")
        self.prompts.report.show()
        for note in self.reward.notes if self.reward else ():
            log.info(note)

    def inspect(self, shown: int) -> dict[str, Any]:
        estimates: dict[str, Any] = {"calls": {"model": len(self.prompts.report.rows) * self.recipe.generation.n}}
        if self.model.is_local:
            estimates["memory_bytes"] = self.model.memory()
            estimates["gpus"] = cards.for_answering(self.model.memory(on_gpu=True))
        notes = {"notes": self.reward.notes if self.reward else []}
        return self.prompts.findings(shown) | {"model": notes, "estimates": estimates}

    def write_stub(self, folder: RunWriter) -> dict[str, Any]:
        """The real prompts with placeholder candidates, of which some are good and some are bad."""
        n = self.recipe.generation.n
        replies = [Reply(f" (candidate {at + 1})") for at in range(n)]

        def row(prompt: PromptRow) -> dict[str, Any]:
            totals: list[float | None] = [_STUB_SCORE * (-1) ** (prompt.number + at) for at in range(n)]
            scores = RewardScores(totals, {}) if self.reward else None
            return row_of(prompt, replies, scores, verbatim=self.verbatim)

        GenerationsFile(folder).append(map(row, self.prompts.usable()))
        return {}

    def run(self, folder: RunWriter, progress: Progress) -> dict[str, Any]:
        started, settings, report = time.monotonic(), self.recipe.generation, self.prompts.report
        output = GenerationsFile(folder)
        folder.log("resumed" if output.rows else "started", rows=output.rows)
        if output.rows:
            log.info(f"Resuming after row {output.rows:,} of {report.read:,}")
        if report.has_unlisted_notes:
            folder.write_lines(ALL_NOTES, report.all_notes("prompts"))

        def count(asked: int, done: int, missing: int) -> None:
            progress("Generating", output.rows * settings.n + asked - missing + done, report.read * settings.n)

        with open_replies(folder.path / REPLIES) as database:
            caller = Caller(self.model, Sampling(settings.max_new_tokens, settings.temperature), database)
            for batch in self.prompts.batches(self._batch_sizes(), output.rows):
                requests = [self._requests(prompt) for prompt in batch]
                asked = [request for own in requests for request in own]
                answers = iter(caller.ask(asked, partial(count, len(batch) * settings.n)))
                output.append(
                    self._scored(batch, [list(islice(answers, len(own))) for own in requests], folder.path)
                )
                caller.release()
        folder.record(paths={"model": self.model.describe()})
        metrics = summarize(rows_in(output.path), settings.n)
        self._require_most(metrics)
        return metrics | {"seconds": round(time.monotonic() - started, 3)}

    def _batch_sizes(self) -> Iterator[int]:
        """In rows."""
        size, largest = _FIRST_BATCH, _LARGEST_BATCH
        if not self.model.is_local:
            size, largest = self.config.concurrency, self.config.concurrency * _REQUESTS_PER_CONNECTION
        while True:
            yield max(size // self.recipe.generation.n, 1)
            size = min(2 * size, largest)

    def _requests(self, prompt: PromptRow) -> list[Request]:
        """A request's digest is its seed. So a sample depends on its row and its number, and not on its batch."""
        if not (prompt.example and prompt.row):
            return []
        turns = [turn(message["role"], message["content"]) for message in prompt.example.as_chat().prompt]
        tokens = tuple(prompt.row.prompt.tolist()) if self.model.is_local else ()
        draws = (f"{self.recipe.seed} {prompt.number} {at}" for at in range(self.recipe.generation.n))
        return [Request(turns, draw, tokens=tokens) for draw in draws]

    def _scored(
        self, batch: Sequence[PromptRow], replies: list[list[Reply]], folder: Path
    ) -> list[dict[str, Any]]:
        rows = list(zip(batch, replies, strict=True))
        if not self.reward:
            return [row_of(prompt, own, None, verbatim=self.verbatim) for prompt, own in rows]
        rollouts = [
            prompt.rollout.with_reply(reply)
            for prompt, own in rows
            for reply in own
            if prompt.rollout and not reply.failure
        ]
        found = self.reward.scores(rollouts, cache=folder)

        def by_row(values: Sequence[Any], missing: Any = None) -> list[list[Any]]:
            remaining = iter(values)
            return [[missing if reply.failure else next(remaining) for reply in own] for own in replies]

        parts = {name: by_row(values) for name, values in found.parts.items()}
        scores = (
            RewardScores(totals, {name: parts[name][at] for name in parts}, feedback)
            for at, (totals, feedback) in enumerate(
                zip(by_row(found.totals), by_row(found.feedback, ""), strict=True)
            )
        )
        return [row_of(*row, own, verbatim=self.verbatim) for row, own in zip(rows, scores, strict=True)]

    def _require_most(self, metrics: Mapping[str, Any]) -> None:
        counts, limit = metrics["counts"], self.recipe.data.max_dropped
        lost = counts["unusable_rows"] + counts["unanswered_rows"]
        if counts["unanswered_rows"] and (lost > limit * counts["rows"] or lost == counts["rows"]):
            reasons = " ".join(by_reason(metrics["failed_rows"]))
            raise InputError(
                f"{lost:,} of {counts['rows']:,} rows got no answer. {reasons} "
                f"Run again to retry them, or raise `data.max_dropped` (now {limit:g}) to go without them."
            )


def _open(
    recipe: GenerateRecipe, config: ChatModelConfig, data: PromptData
) -> tuple[ChatModel, PromptRenderer | None]:
    settings = recipe.generation
    if config.base_url:
        return open_model(config.model_copy(update={"extra_body": config.extra_body | settings.filters})), None
    source = locate_model(config.name, config.revision, trust_remote_code=config.trust_remote_code)
    run = run_of_model(config.name)
    knows_turns = has_turns(run) if run else export_record(Path(config.name)).get("has_turns", True)
    if recipe.system_prompt and not knows_turns:
        raise InputError("`system_prompt` has no effect: this model was trained on plain text, not on chats.")

    from align.generate.local import CandidateModel
    from lmbase.models.loading import load_template

    model = CandidateModel(source, template := load_template(source, data), settings)
    if recipe.data.template_date:
        template.check_prints_date()
    room = model.context and model.context - min(settings.max_new_tokens, model.context // 2)
    limit = min(filter(None, (data.max_length, room)), default=None)
    return model, PromptRenderer(template, limit, data.verbatim or (template.is_native and not knows_turns))
