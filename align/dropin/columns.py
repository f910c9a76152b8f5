"""Tokenized rows that can also be read as TRL's prepared data sets are, by their columns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, Self

from datasets import Dataset, Features, List, Value

from lmbase.data.rows import Row

ID_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
# Each of these leaves a `Dataset` as it is, so it can be called on a copy.
_OF_DATASET = {
    *("select", "filter", "map", "shuffle", "sort", "take", "skip", "shard", "train_test_split", "unique", "iter"),
    *("add_column", "select_columns", "remove_columns", "rename_column", "rename_columns", "with_format"),
    *("to_dict", "to_list", "to_pandas", "to_json", "to_csv", "to_parquet", "save_to_disk"),
    *("shape", "num_columns"),
}


@dataclass(frozen=True, eq=False, slots=True)
class DatasetRow(Row):
    """It is not a `Mapping`, because data loaders would turn that into a plain dict."""

    given: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def with_columns(cls, row: Row, given: dict[str, Any]) -> Self:
        return cls(**{own.name: getattr(row, own.name) for own in fields(Row)}, given=given)

    def __getitem__(self, name: str) -> Any:
        if name not in ID_COLUMNS:
            return self.given[name]
        sequence = self.sequences[-1 if name == "rejected_ids" else 0]
        return (sequence.prompt if name == "prompt_ids" else sequence.ids[len(sequence.prompt) :]).tolist()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> list[str]:
        return list(dict.fromkeys([*self.given, *ID_COLUMNS]))

    def values(self) -> list[Any]:
        return [self[name] for name in self]

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self[name]) for name in self]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class DatasetRows(list[DatasetRow]):
    """A list of rows. A `Dataset`'s methods, such as `select` and `to_pandas`, work on a copy of its columns."""

    def __init__(self, rows: Iterable[DatasetRow], features: Any) -> None:
        """`features` are those of the given columns. A stream may have none."""
        super().__init__(rows)
        self._features = features

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, str):
            return [row[at] for row in self]
        if isinstance(at, Iterable) and getattr(at, "ndim", None) != 0:
            return DatasetRows((self[index] for index in at), self._features)
        found = super().__getitem__(at)
        return DatasetRows(found, self._features) if isinstance(at, slice) else found

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_DATASET:
            raise AttributeError(f"The trainer's rows have no `{name}`. For a `Dataset`, call `to_dataset()`.")
        return getattr(self.to_dataset(), name)

    def __repr__(self) -> str:
        return f"DatasetRows(features={self.column_names}, num_rows={len(self)})"

    @property
    def num_rows(self) -> int:
        return len(self)

    @property
    def column_names(self) -> list[str]:
        return list(self[0] if self else ID_COLUMNS)

    @property
    def features(self) -> Any:
        given = self._features or Dataset.from_list([row.given for row in self]).features
        return Features({**given, **dict.fromkeys(ID_COLUMNS, List(Value("int64")))})

    def to_dataset(self) -> Dataset:
        features = self.features
        return Dataset.from_dict({name: [row.get(name) for row in self] for name in features}, features)
