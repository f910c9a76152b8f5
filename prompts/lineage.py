"""Every prompt of an experiment, with its parent, its score and whether it was kept."""

from dataclasses import dataclass


@dataclass(eq=False)
class Candidate:
    """One line of `lineage.jsonl`."""

    id: int
    kind: str  # system, user or examples
    task: str | None
    search: str  # `search`, `induction`, `adaptation before` or `adaptation after`
    round: int  # 0 for a given prompt
    parent: int | None
    text: str
    analysis: str | None = None
    rejected: str | None = None  # why it has no score
    score: float | None = None  # on `rows` validation rows, in the round that proposed it
    rows: int = 0
    chosen: bool = False  # It was the best at some point, or was taken into the beam.


class Lineage(list[Candidate]):
    def start(self, text: str, task: str | None, search: str, kind: str = "user") -> Candidate:
        self.append(Candidate(len(self), "system" if task is None else kind, task, search, 0, None, text))
        return self[-1]

    def add(self, text: str, parent: Candidate, round: int) -> Candidate:
        self.append(Candidate(len(self), parent.kind, parent.task, parent.search, round, parent.id, text))
        return self[-1]

    def has(self, text: str, relative: Candidate) -> bool:
        """Whether this text was already accepted for the same task and search as `relative`."""
        return any(
            not other.rejected and (other.task, other.search, other.text) == (relative.task, relative.search, text)
            for other in self
        )
