"""`task: audit`: writes a copy of the corpus without its suspect rows."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from attribution.config import AuditRecipe
from attribution.counts import worst_rows
from attribution.index.copying import CorpusCopyJob
from lmbase.jobs import Job
from lmbase.runs import RunWriter

if TYPE_CHECKING:
    from attribution.attributor import Attributor

_FEWEST_LISTED = 20


def prepare(recipe: AuditRecipe, earlier: Mapping[str, Any]) -> Job:
    """`earlier` is not needed, because this recipe names nothing on the Hub."""
    return AuditJob(recipe)


class AuditJob(CorpusCopyJob):
    def __init__(self, recipe: AuditRecipe) -> None:
        super().__init__(recipe, "drop", recipe.drop)

    def _copy(self, attributor: "Attributor", folder: RunWriter) -> dict[str, Any]:
        found = attributor.audit()
        dropped = worst_rows(found["rows"], self._count)
        listed = found["rows"][: max(len(dropped), _FEWEST_LISTED)]
        return found | {"rows": listed, "dropped": len(dropped)} | self._write(attributor, dropped, folder)
