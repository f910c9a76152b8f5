"""`task: select`: writes a copy of the corpus without the rows behind some answers, or with only those rows."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from attribution.config import SelectRecipe
from attribution.corpus import digest_of, plain_text
from attribution.index.copying import CorpusCopyJob
from lmbase.errors import InputError, quoted
from lmbase.jobs import Job
from lmbase.runs import RunWriter

if TYPE_CHECKING:
    from attribution.attributor import Attributor
    from attribution.index.queries import Query

# Only the scripts that put spaces between words count: Latin, Greek and Cyrillic.
_NOT_IN_A_WORD = r"(?!(?<=[0-9a-z\u00c0-\u052f])[0-9a-z\u00c0-\u052f])"


def prepare(recipe: SelectRecipe, earlier: Mapping[str, Any]) -> Job:
    """`earlier` is not needed, because this recipe names nothing on the Hub."""
    return SelectionJob(recipe)


class SelectionJob(CorpusCopyJob):
    def __init__(self, recipe: SelectRecipe) -> None:
        super().__init__(recipe, "drop" if recipe.drop else "keep", recipe.drop or recipe.keep or 0)

        from attribution.index.queries import QueryReader  # It imports torch.

        self._recipe, self._reader = recipe, QueryReader(self._indexed, recipe.trust_remote_code)
        records, queries = self._reader.parse(recipe.queries)
        if "model" not in self._indexed.record["recipe"] and any(query.is_generated for query in queries):
            raise InputError(
                f"A query in {recipe.queries} has no answer, and the run {self._indexed.path} has no `model` to "
                "write one. Give every query a `completion`."
            )
        if recipe.instead_of and any(query.contrast for query in queries):
            raise InputError(
                f"`instead_of` is set, but a query in {recipe.queries} has its own `instead_of` or `rejected`. "
                "Remove one of the two."
            )
        counts = {"read": len(queries), "kept": len(queries), "dropped": []}
        report = {"source": recipe.queries, "layout": "queries"} | counts
        self.data_record = {"queries": report | {"fingerprint": digest_of(records).hexdigest()}}

    def _copy(self, attributor: "Attributor", folder: RunWriter) -> dict[str, Any]:
        recipe, queries = self._recipe, self._reader.read(self._recipe.queries)
        wanted = re.compile(re.escape(recipe.containing or ""), re.IGNORECASE)
        answers, traced = [], []
        for query in queries:
            if is_traced := bool(wanted.search(plain_text(query.example).answer)):
                query = self._contrasted(query, wanted)
                is_traced = not query.has_no_difference
            traced += [query] * is_traced
            answers.append(query.as_json() | {"traced": is_traced})
        if not traced:
            problem = f"contains {recipe.containing!r}" if recipe.containing else "differs from its `instead_of`"
            problem += " as a whole word" * bool(recipe.containing and recipe.instead_of)
            raise InputError(
                f"None of the {len(answers)} answers {problem}, so none can be traced. The first answer is "
                f"{quoted(answers[0]['completion'], 200)}. Change `queries` or `containing`."
            )
        selected = attributor.select(traced, self._count)
        found = {"answers": answers, "selected": attributor.rows(selected), "trust": attributor.trust}
        return self._write(attributor, selected, folder) | found

    def _contrasted(self, query: "Query", wanted: re.Pattern[str]) -> "Query":
        """With `containing`, the contrast keeps the rest of the answer's wording, which then cancels out."""
        if not (right := self._recipe.instead_of):
            return query
        whole = re.compile(f"{_NOT_IN_A_WORD}{wanted.pattern}{_NOT_IN_A_WORD}", re.IGNORECASE)
        text = whole.sub(lambda _: right, plain_text(query.example).answer) if wanted.pattern else right
        return query._replace(contrast=self._reader.with_answer(query.example, text))
