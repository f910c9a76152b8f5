"""The rows to evaluate on: those of `data.eval`, or those that a training run held out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import xxhash

from align.evaluation.models import EvaluatedModel
from align.evaluation.reading import asked_kind
from align.evaluation.resolved import ResolvedEvaluation
from lmbase.data.cache.storage import SourceToTokenize, tokenized
from lmbase.data.messages import Example, Text, identity, prompt_key_of
from lmbase.data.records import Record, place_of
from lmbase.data.report import DataReport, Renders, render_table
from lmbase.data.rows import Row, fingerprint
from lmbase.data.splits import check_threshold, divide
from lmbase.data.stats import masks, statistics_of, summarize, summarize_text
from lmbase.data.tables import Table, TableSchema
from lmbase.errors import InputError, RowError
from lmbase.models.hub import locate_model, on_behalf_of
from lmbase.runs import whereabouts


class EvalExample(NamedTuple):
    record: Record
    example: Example
    has_answer: bool
    as_input: tuple[Example, str | None] | None = None  # from `TableSchema.as_input`, for a reward

    @property
    def has_prompt(self) -> bool:
        return not (isinstance(self.example, Text) and self.example.is_document)


@dataclass(frozen=True)
class _RenderedByAll(Renders):
    """A row is kept only if both the model and its reference can render it."""

    models: Sequence[EvaluatedModel]

    def render(self, line: int, example: Example) -> tuple[Row, list[str]]:
        rendered = [model.render(line, example) for model in self.models]
        counts = {tuple(sequence.count for sequence in row.sequences) for row, _ in rendered if row.sequences}
        if len(counts) > 1 and any(cuts for _, cuts in rendered):
            raise RowError("it is truncated differently for the model and its reference; raise `max_length`")
        return rendered[0]


class EvalRows:
    def __init__(self, resolved: ResolvedEvaluation, models: Sequence[EvaluatedModel]) -> None:
        table = resolved.table or _held_out(resolved)
        self.kind = table.kind
        self.data_report: DataReport = render_table(table, _RenderedByAll(models), resolved.data.max_dropped)
        records = [table.records[number] for number in self.data_report.numbers]
        self.items = [EvalExample(r, table.example(r), table.has_answer(r), table.as_input(r)) for r in records]
        self._reads_all_fields = resolved.reward is not None
        self.trained_on: list[dict[str, Any]] | None = None
        if (prompts := resolved.trained_prompts) is not None:
            self.trained_on = [place_of(i.record) for i in self.items if prompt_key_of(i.example) in prompts]

    def statistics(self) -> dict[str, Any]:
        if self.data_report.rows[0].sequences:
            found = statistics_of(list(map(summarize, self.data_report.rows)), None, "tokens")
        else:
            found = statistics_of([summarize_text(i.record, i.example) for i in self.items], None, "characters")
        if not any(item.has_answer for item in self.items):
            found["lengths"] = {"prompt": found["lengths"]["prompt"]}
        return found | {"overlap": self.trained_on}

    def masks(self, model: EvaluatedModel, shown: int) -> list[dict[str, Any]]:
        """A row with only a prompt is shown without the placeholder for its answer."""
        if not model.local:
            return []
        found = masks(self.data_report.rows[:shown], model.local.template.tokenizer, self.kind)
        if not self.items[0].has_answer:
            return [mask | {"text": mask["text"][:1]} for mask in found]
        return found

    def as_json(self) -> dict[str, Any]:
        content = "".join(identity(item.example) for item in self.items) + fingerprint(self.data_report.rows)
        if self._reads_all_fields:
            content += ascii([sorted(map(ascii, item.record.fields.items())) for item in self.items])
        return self.data_report.as_json() | {"fingerprint": xxhash.xxh3_128_hexdigest(content.encode())}


def _held_out(resolved: ResolvedEvaluation) -> Table:
    """The run's held-out rows. Its data is tokenized again, or found in the cache, which shows it unchanged."""
    from lmbase.data.rendering import Renderer
    from lmbase.models.loading import load_template

    trained = resolved.trained
    assert trained
    recipe, data, is_first_release = trained.recipe, trained.recipe.data, trained.is_first_release
    name, source, limit = ("eval", data.eval, data.eval_limit) if data.eval else ("train", data.train, data.limit)
    kinds = (trained.objective.data_kind,)
    schema = TableSchema.read(
        source,
        limit,
        data.columns,
        kinds,
        as_first_release=is_first_release,
        label_threshold=data.label_threshold,
        prompt_template=getattr(data, "prompt_template", None),
    )
    trusts = resolved.specs["model"].config.trust_remote_code
    with on_behalf_of(whereabouts(trained.run)):
        start = locate_model(recipe.model, recipe.revision, trust_remote_code=trusts)
    template = load_template(replace(start, has_first_defaults=is_first_release), data)
    found = tokenized(
        SourceToTokenize(source, limit, schema), Renderer(template, data.max_length, verbatim=data.verbatim)
    )
    if not trained.has_read(found.fingerprint, name):
        raise InputError(
            f"The rows of {schema.source} have changed since {trained.run.path} read them, so its held-out rows "
            "cannot be found. Restore the file, or give other rows as `data.eval`."
        )
    held = found.rows if data.eval else found.rows[divide(found.rows, data, recipe.seed).held_out]
    if kind := asked_kind(resolved.data):
        given = resolved.data.label_threshold
        threshold = data.label_threshold if given is None else given
        schema = TableSchema.read(source, limit, data.columns, (kind,), label_threshold=threshold)
        check_threshold(given, [schema])
    return Table.of(schema, held[: resolved.data.eval_limit].records())
