"""Turns a recipe's `data` section into training rows and held-out rows."""

import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lmbase.data.cache.rows import CachedRows, Numbers
from lmbase.data.cache.storage import SourceToTokenize, TokenizedSource, tokenized
from lmbase.data.config import DataConfig, weights_of
from lmbase.data.messages import Example
from lmbase.data.records import Record, commonest, place_of, where
from lmbase.data.rendering import Renderer
from lmbase.data.report import MAX_LISTED
from lmbase.data.rows import LABELLED, Answer, DataKind, Row
from lmbase.data.sources import files_of, name_of
from lmbase.data.tables import TableSchema
from lmbase.data.templates import Template
from lmbase.errors import InputError

log = logging.getLogger(__name__)
DEFAULT_EVAL_LIMIT = 1000


class Division(NamedTuple):
    """Positions among a source's kept rows."""

    train: Numbers  # sampled by weight, so that one may appear several times
    held_out: Numbers
    mixture: list[dict[str, Any]]  # each source's counts


@dataclass(frozen=True)
class Splits:
    train: CachedRows  # as the trainer gets them: sampled by weight, and with long documents split into pieces
    held_out: CachedRows
    sources: dict[str, TokenizedSource]
    mixture: list[dict[str, Any]]
    eval_limit: int | None  # that applied, by the recipe or by default

    @cached_property
    def eval(self) -> list[Row]:
        """The held-out rows, in memory."""
        return list(self.held_out)

    @property
    def eval_examples(self) -> list[Example]:
        schema = self.sources.get("eval", self.sources["train"]).report.schema
        return list(map(schema.example, self.held_out.records()))

    @property
    def not_held_out(self) -> CachedRows:
        """The kept rows of `data.train` that are not held out, whether or not a mixture samples them."""
        rows = self.sources["train"].rows
        return (
            rows if "eval" in self.sources else rows[np.flatnonzero(~np.isin(rows.numbers, self.held_out.numbers))]
        )

    @cached_property
    def overlap(self) -> list[Record]:
        """The held-out rows whose prompt is also trained on. Only `data.eval` can have any."""
        held = list(self.held_out.summaries()) if "eval" in self.sources else []
        seen = {row.prompt_key for row in held}.intersection(self.train.distinct().prompt_keys() if held else ())
        return [Record(row.place.line, None, row.place.file) for row in held if row.prompt_key in seen]

    @property
    def uses_template(self) -> bool:
        return self.sources["train"].report.uses_template

    def as_json(self) -> dict[str, Any]:
        sources = self.sources.items()
        record = {name: own.report.as_json(MAX_LISTED) | {"fingerprint": own.fingerprint} for name, own in sources}
        if "eval" not in record:
            record["train"]["held_out"] = [place_of(row.place) for row in self.held_out.summaries()]
        if self.mixture:
            record["train"]["mixture"] = self.mixture
        return record

    @property
    def has_unlisted_notes(self) -> bool:
        return any(source.report.has_unlisted_notes for source in self.sources.values())

    def all_notes(self) -> Iterator[dict[str, Any]]:
        return (note for name, source in self.sources.items() for note in source.report.all_notes(name))


def open_sources(
    config: DataConfig, kind: DataKind, *, as_first_release: bool = False
) -> dict[str, SourceToTokenize]:
    """Reads the first rows of each file, and checks all that can be checked without a tokenizer."""
    opened = {}
    for name, source, limit in (("train", config.train, config.limit), ("eval", config.eval, config.eval_limit)):
        if source is not None:
            schema = TableSchema.read(
                source,
                limit,
                config.columns,
                (kind,),
                as_first_release=as_first_release,
                label_threshold=config.label_threshold,
                prompt_template=getattr(config, "prompt_template", None),
            )
            opened[name] = SourceToTokenize(source, limit, schema)
    check_threshold(config.label_threshold, [source.schema for source in opened.values()])
    return opened


def check_threshold(threshold: float | None, schemas: Sequence[TableSchema]) -> None:
    if threshold is None or any(schema.uses_threshold for schema in schemas):
        return
    if any(schema.kind == LABELLED for schema in schemas):
        reason = f"{schemas[0].source} has no label that it would change"
    else:
        reason = "only `task: kto` turns ratings into labels, and `task: generate` did not write these rows"
    raise InputError(f"`data.label_threshold` has no effect, because {reason}. Remove it.")


def render_splits(
    sources: dict[str, SourceToTokenize],
    config: DataConfig,
    template: Template,
    seed: int,
    *,
    limit_eval: bool = False,
) -> Splits:
    """With `limit_eval`, `data.eval_limit` defaults to `DEFAULT_EVAL_LIMIT`."""
    renderer, found = Renderer(template, config.max_length, verbatim=config.verbatim), {}
    for name, source in sources.items():
        found[name] = tokenized(source, renderer)
        found[name].report.check(config.max_dropped)
    rows = found["train"].rows
    is_large = not config.eval and config.eval_fraction * len(rows) > DEFAULT_EVAL_LIMIT
    if limit_eval and is_large and config.eval_limit is None:
        config = config.model_copy(update={"eval_limit": DEFAULT_EVAL_LIMIT})
    train, held, mixture = divide(rows, config, seed)
    held_out = found["eval"].rows if "eval" in found else rows[held]
    if found["train"].report.schema.kind == LABELLED:
        _check_both_labels(found["train"], rows[train], rows[held], config)
    return Splits(rows[train].in_pieces(), held_out, found, mixture, config.eval_limit)


def _only_label(rows: CachedRows) -> bool | None:
    """The label of all the answers, or None if there are both labels or no answers."""
    labels = (label for row in rows.summaries() for label in row.labels)
    first = next(labels, None)
    return first if all(label == first for label in labels) else None


def _check_both_labels(source: TokenizedSource, train: CachedRows, held: CachedRows, config: DataConfig) -> None:
    if (is_good := _only_label(train)) is None:
        return
    report = source.report
    present, absent = ("good", "bad") if is_good else ("bad", "good")
    count = report.seen.bad_answers if is_good else report.seen.answers - report.seen.bad_answers
    if count and count == sum(row.labels.count(not is_good) for row in held.summaries()):
        fix = f"Its {absent} answers ({count}) are all held out. Add more, or set `data.eval_fraction: 0`."
    elif count:
        fix = f"The mixture samples none of its {absent} answers. Give their source a larger `weight`."
    else:
        ways = [f"Add {absent} answers"]
        ways += [f"{'raise' if is_good else 'lower'} `data.label_threshold`"] * report.schema.uses_threshold
        ways += ["raise `data.limit`"] * bool(config.limit) + ["fix the dropped rows"] * bool(report.seen.faults)
        fix = ", or ".join(ways + ["use `task: sft`"] * is_good) + "." + commonest(report.dropped)
    fields = " and ".join(report.schema.label_fields[:5])
    raise InputError(
        f"{report.schema.source}: all {len(train):,} training answers are labelled {present} by {fields}, and "
        f"KTO needs both good and bad ones. {fix}"
    )


def divide(rows: Sequence[Row], config: DataConfig, seed: int) -> Division:
    """Rows are held out before any sampling."""
    keys = rows.prompt_keys() if isinstance(rows, CachedRows) else (row.prompt_key for row in rows)
    is_held = np.zeros(len(rows), np.bool_)
    if not config.eval and config.eval_fraction:
        is_held = hold_out(keys, config.eval_fraction, config.eval_limit, seed)
    train, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    if not (weights := weights_of(config.train)):
        return Division(train, held, [])
    assert isinstance(config.train, list)
    part_of = {file.name: file.part for file in files_of(config.train)}
    if isinstance(rows, CachedRows):
        parts = np.array([part_of[name] for name in rows.table.files])[rows.column("file")]
    else:
        parts = np.array([part_of[row.file] for row in rows])
    mixed, account = [], []
    for number, (part, weight) in enumerate(zip(config.train, weights, strict=True)):
        own = train[parts[train] == number]
        count = round(len(train) * weight / sum(weights))
        if count and not len(own):
            raise InputError(f"{name_of(part.source)} has a `weight`, but no training rows are left. Add rows.")
        # Every row is taken once before any is taken twice.
        passes, rest = divmod(count, len(own) or 1)
        order = random.Random(f"{seed} {number}").sample(range(len(own)), len(own))
        mixed += [np.tile(own, passes), own[order[:rest]]]
        account.append({"source": name_of(part.source), "weight": weight, "rows": len(own), "drawn": count})
    return Division(np.concatenate(mixed), held, account)


def hold_out(prompt_keys: Iterable[bytes], fraction: float, limit: int | None, seed: int) -> Any:
    """Whether each row is held out. No prompt is in both splits, and at least one stays in training.

    Prompts are chosen by their hash, so removing a few training rows does not change which are held out.
    """
    hashes = np.fromiter((xxhash.xxh3_64_intdigest(key, seed) for key in prompt_keys), np.uint64)
    prompts = np.unique(hashes)
    count = min(max(round(fraction * len(prompts)), int(fraction > 0)), len(prompts) - 1)
    if limit is not None:
        count = min(count, max(limit * len(prompts) // len(hashes), 1))
    return hashes < prompts[count]


def in_pieces(rows: list[Row]) -> list[Row]:
    """`CachedRows.in_pieces`, for rows in memory."""
    return [
        piece
        for row in rows
        for piece in ([replace(row, answers=(Answer((s,)),)) for s in row.sequences] if row.is_document else [row])
    ]


def show(splits: Splits) -> None:
    for source in splits.sources.values():
        source.report.show()
    for part in splits.mixture:
        log.info("Mixture: {drawn} training rows were sampled from the {rows} rows of {source}".format(**part))
    log.info(f"Training on {len(splits.train)} rows, with {len(splits.held_out)} held out")
    is_labelled = splits.sources["train"].report.schema.kind == LABELLED
    if is_labelled and (is_good := _only_label(splits.held_out)) is not None:
        log.warning(
            f"Every held-out answer is labelled {'good' if is_good else 'bad'}, so the held-out metrics cannot "
            "compare good answers with bad ones. Hold out more rows, or set `data.eval`"
        )
    if seen := splits.overlap:
        log.warning(
            f"{len(seen)} held-out rows (the first on {where(seen[0])}) have a prompt that is also trained on, "
            "so the held-out metrics may look better than they would on new prompts"
        )
