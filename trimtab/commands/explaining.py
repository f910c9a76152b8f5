"""`trimtab explain`, `trimtab audit` and `trimtab index`. They check their options before they load anything."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from attribution.config import AttributionRecipe
from attribution.counts import checked, worst_rows
from attribution.explained import finished_run
from lmbase.errors import InputError
from trimtab.report import pages
from trimtab.report.answers import page_of_explanations
from trimtab.report.audit import page_of_audit
from trimtab.results.attribution import MEANING, show_explanation
from trimtab.results.audit import SHOWN_ROWS, show_audit
from trimtab.results.selection import show_selected
from trimtab.terminal import console, reporting, say

if TYPE_CHECKING:
    from attribution.attributor import Attributor

_MOST_EXPLAINED = 3


class Question(NamedTuple):
    """The options that say what to explain."""

    prompt: str | None
    response: str | None
    instead_of: str | None
    file: Path | None
    top: int
    by: str | None
    highlight: bool | None

    def queries(self) -> Path | list[dict[str, Any]]:
        if (self.prompt is None) == (self.file is None):
            raise InputError("Give either --prompt with one prompt, or --queries with a file of prompts.")
        if self.response is not None and (self.file or not self.response.strip()):
            raise InputError("--response needs --prompt and must not be empty. Omit it to have the model answer.")
        if self.instead_of is not None and (self.file or not self.instead_of.strip()):
            raise InputError(
                "--instead-of needs --prompt and must not be empty. In a file, use an `instead_of` column."
            )
        return self.file or [{"prompt": self.prompt, "completion": self.response, "instead_of": self.instead_of}]

    def highlights(self, run: Path) -> bool:
        """Highlighting embeds each top row about 30 times, which is slow if that takes the model's gradients."""
        if self.highlight is not None:
            return self.highlight
        return not (
            self.file or AttributionRecipe.model_validate(finished_run(run).record["recipe"]).reads_gradients
        )


class Copy(NamedTuple):
    """The options that ask for a filtered copy of the corpus."""

    keep: str | None
    drop: str | None
    to: Path | None

    @property
    def amount(self) -> int | str:
        return checked(self.keep, "--keep") if self.drop is None else checked(self.drop, "--drop")

    def check(self, usage: str) -> None:
        if (self.keep is not None) + (self.drop is not None) != (self.to is not None):
            raise InputError(f"To write a copy of the corpus, give {usage}.")
        if self.to and self.amount and self.to.exists():
            raise InputError(f"{self.to} already exists. Give --to a new file name.")

    def write(self, attributor: "Attributor", rows: list[int]) -> dict[str, Any]:
        assert self.to
        written, total = attributor.write(rows, self.to, drop=self.drop is not None)
        return {"to": str(self.to), "rows": written, "of": total, "selected": rows}


def explain(run: Path, question: Question, copy: Copy, page: Path | None, *, as_json: bool, trusts: bool) -> None:
    asked = question.queries()
    copy.check("--to with one of --keep and --drop")
    pages.check_free(page)
    with reporting():
        attributor = _load(run, trusts)
        found = attributor.explain(asked, top=question.top, by=question.by, highlight=question.highlights(run))
        result: dict[str, Any] = {"meaning": MEANING, "trust": attributor.trust, "queries": found}
        if page:
            pages.save(page, page_of_explanations(run, result, question.by))
        if not as_json:
            # When a file of queries selects rows, a summary takes the place of each query's tables.
            for explanation in () if copy.to and len(found) > _MOST_EXPLAINED else found:
                show_explanation(explanation, question.by)
            console().print(MEANING)
            console().print(attributor.trust, style="bold")
        if copy.to:
            result["written"] = copy.write(attributor, attributor.select(asked, copy.amount))
    if as_json:
        print(json.dumps(result, indent=2))
    elif copy.to:
        selected = attributor.rows(result["written"]["selected"])
        show_selected(selected, "Kept" if copy.drop is None else "Dropped", found)
        _say_written(result["written"])


def audit(run: Path, top: int | None, copy: Copy, page: Path | None, *, as_json: bool, trusts: bool) -> None:
    copy.check("--to with --drop")
    pages.check_free(page)
    with reporting():
        attributor = _load(run, trusts)
        found = attributor.audit()
        if copy.to:
            found["written"] = copy.write(attributor, worst_rows(found["rows"], copy.amount))
    if page:
        pages.save(page, page_of_audit(run, found))
    if as_json:
        print(json.dumps(found | {"rows": found["rows"][:top]}, indent=2))
        return
    show_audit(found, top or SHOWN_ROWS)
    if copy.to:
        _say_written(found["written"])


def _say_written(written: dict[str, Any]) -> None:
    place = f"the folder {written['to']}" if Path(written["to"]).is_dir() else written["to"]
    say(f"Wrote {written['rows']:,} of {written['of']:,} rows to {place}")


def add(run: Path, file: Path, *, trusts: bool) -> None:
    with reporting() as progress:
        added = _load(run, trusts).add(file, progress)
    console().print(f"Added {added:,} rows to the index." if added else "The index already has all of these rows.")


def _load(folder: Path, trusts: bool) -> "Attributor":
    run = finished_run(folder)

    from attribution.attributor import Attributor

    return Attributor.load(run, trust_remote_code=trusts)
