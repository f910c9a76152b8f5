"""Which kind of data an evaluation reads a file as. The same file may hold completions, pairs and a ranking."""

import json
from functools import partial

from align.config import TrainingRecipe
from align.evaluation.config import EvalData
from align.objectives.table import objective_of
from lmbase.data.config import named_in
from lmbase.data.records import field_key
from lmbase.data.rows import COMPLETIONS, LABELLED, PREFERENCES, PROMPTS, RANKINGS, DataKind
from lmbase.data.splits import check_threshold
from lmbase.data.tables import Table
from lmbase.data.verdicts.spellings import is_guess
from lmbase.errors import InputError

_KINDS = {"pairs": PREFERENCES, "labels": LABELLED, "rankings": RANKINGS}
_PLAIN = (PREFERENCES, COMPLETIONS, PROMPTS)


def asked_kind(data: EvalData) -> DataKind | None:
    """A threshold asks for labels, as nothing else uses one."""
    return _KINDS[data.kind] if data.kind else None if data.label_threshold is None else LABELLED


def read_table(data: EvalData, trained: TrainingRecipe | None, *, has_reward: bool) -> Table:
    """For a reward, rows that have no answers to score are read as `generate` and `online` read them."""
    assert data.eval
    as_prompts = partial(Table.read, data.eval, data.eval_limit, data.columns, (PROMPTS,))
    own = objective_of(trained).data_kind if trained else None
    if data.prompt_template:
        return as_prompts(prompt_template=data.prompt_template)
    if asked_kind(data) or not (has_reward or own == PROMPTS):
        return _with_answers(data, trained)
    try:
        table = _with_answers(data, trained)
    except InputError:
        return as_prompts()
    return table if all(map(table.has_answer, table.records)) else as_prompts()


def note_unmapped(table: Table, data: EvalData, trained: TrainingRecipe) -> None:
    """Another file may have other fields, so it does not inherit the run's `data.columns`."""
    columns = {ours: theirs for ours, theirs in trained.data.columns.items() if ours != "ignore"}
    mapped = {field_key(name) for theirs in columns.values() for name in named_in(theirs)}
    unread = [name for name in table.unread if field_key(name) in mapped]
    if unread and not (data.columns or data.prompt_template):
        table.doubts.append(
            f"the run was trained on {', '.join(map(repr, unread))}, which this evaluation does not read; to read "
            f"the file as the run did, set `data.columns: {json.dumps(columns, ensure_ascii=False)}`"
        )


def _with_answers(data: EvalData, trained: TrainingRecipe | None) -> Table:
    """As `data` asks. Otherwise as the `trained` run read its own rows, if this file has such rows."""
    assert data.eval
    read = partial(Table.read, data.eval, data.eval_limit, data.columns)
    asked, own = asked_kind(data), objective_of(trained).data_kind if trained else None
    if asked and (asked != LABELLED or data.label_threshold is not None):
        table = read((asked,), label_threshold=data.label_threshold)
        check_threshold(data.label_threshold, [table])
        return table
    if LABELLED not in (asked, own):
        table = read(_PLAIN)
        return read((RANKINGS,)) if own == RANKINGS and table.kind == PREFERENCES else table
    errors = []
    # The run's threshold does not suit a file that has 0 and 1 where the run had ratings.
    for threshold in dict.fromkeys([trained.data.label_threshold if trained else None, None]):
        try:
            return read((LABELLED,), label_threshold=threshold)
        except InputError as error:
            errors.append(error)
    if asked or "label" in data.columns or not all(map(is_guess, (table := read(_PLAIN)).fields)):
        raise errors[0]  # The file has labels, and they cannot be read.
    return table
