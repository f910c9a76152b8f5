"""The recipes that come with Trimtab. They are found by path, so a user's own `recipes` cannot hide them."""

import re
from pathlib import Path

from lmbase.errors import InputError, suggest

FOLDER = Path(__file__).resolve().parents[2] / "recipes"
_LAUNCH = FOLDER / "launch"
_BESIDE = re.compile(r"#.*|(?<=[ \[])([\w/-]+\.py:\w+|data/[\w*.-]+)")  # code and data, outside comments


def summaries() -> dict[str, str]:
    """Each recipe's name, and the comment on its first line."""
    return {
        file.stem: _summary(file)
        for file in sorted(
            FOLDER.glob("*.yaml"), key=lambda f: (f.stem != "demo", f.stem.startswith("gpu-"), f.stem)
        )
    }


def launchers() -> dict[str, str]:
    """The same for the files that launch several processes."""
    return {f"launch/{file.name}": _summary(file) for file in sorted(_LAUNCH.iterdir())}


def samples() -> list[str]:
    """The sample data and code that the recipes read."""
    files = [*FOLDER.glob("*.py"), *(FOLDER / "data").iterdir()]
    return sorted(file.relative_to(FOLDER).as_posix() for file in files)


def _summary(file: Path) -> str:
    lines = file.read_text(encoding="utf-8").splitlines()
    return next(line for line in lines if line.startswith("# ")).removeprefix("# ")


def path_of(name: str) -> Path:
    if name not in summaries():
        raise InputError(
            f"There is no recipe file {name}, and no bundled recipe of that name.{suggest(name, summaries())} "
            "`trimtab recipes` lists them."
        )
    return FOLDER / f"{name}.yaml"


def text_of(name: str) -> str:
    """A recipe's text, with the paths of its sample data and code made absolute, so that a copy runs anywhere."""
    if name in samples():
        return (FOLDER / name).read_text(encoding="utf-8")
    text = (FOLDER / name if name in launchers() else path_of(name)).read_text(encoding="utf-8")
    return _BESIDE.sub(lambda found: _quoted(FOLDER / found[1]) if found[1] else found[0], text)


def _quoted(path: Path) -> str:
    return "'{}'".format(str(path).replace("'", "''"))
