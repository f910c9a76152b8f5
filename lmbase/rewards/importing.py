"""Imports a user's Python file, and identifies its code so that a run can tell when it has changed."""

import ast
import dis
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import invalidate_caches
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from lmbase.errors import UserCodeError

_OURS = (str(Path(__file__).parent), str(Path(inspect.__file__).parent / "asyncio"), "<frozen importlib")
_NEIGHBOURS: dict[str, tuple[Path, str]] = {}  # the file and digest of each module that a user's file imported


def user_traceback(error: BaseException) -> str:
    """The traceback as Python prints it, without the frames that lead to the user's code."""
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(_OURS)]
    return "".join(shown.format()).rstrip()


@contextmanager
def beside(file: Path | None) -> Iterator[None]:
    """In this block, `import` finds the modules in the file's folder first, as it does for a script."""
    if file is None:
        yield
        return
    # Cached bytecode is matched by size and by time in whole seconds, so it could hide a quick edit.
    writes, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, str(file.parent))
    try:
        yield
    finally:
        sys.dont_write_bytecode = writes
        with suppress(ValueError):
            sys.path.remove(str(file.parent))


def file_digests(file: Path) -> dict[str, str]:
    """Of the file and of the modules in its folder that it imports, by their path within that folder."""
    digests, pending = {}, [file]
    while pending:
        if (name := (path := pending.pop()).relative_to(file.parent).as_posix()) not in digests:
            source = path.read_bytes().replace(b"\r\n", b"\n")
            digests[name] = xxhash.xxh3_128_hexdigest(source)
            pending += _imported(source, path, file.parent)
    return digests


def _imported(source: bytes, path: Path, folder: Path) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Executing the file reports it.
        return
    for node in (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)):
        level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
        for alias in node.names:
            place = path.parents[min(level, len(path.parents)) - 1] if level else folder
            for part in filter(None, f"{module}.{alias.name}".split(".")):
                place /= part
                files = (place / "__init__.py", place.with_name(f"{part}.py"))
                yield from (file for file in files if file.is_relative_to(folder) and file.is_file())


def import_file(file: Path, digests: dict[str, str]) -> ModuleType:
    """Executes the file once in a process, and again if it or a module that it imports has changed since."""
    name = f"{file.stem.replace('.', '_')}_{xxhash.xxh3_64_hexdigest(ascii((str(file), digests)).encode())}"
    if name in sys.modules:
        return sys.modules[name]
    _check_not_hidden(file, digests)
    _forget_stale_neighbours(file, digests)
    spec = spec_from_file_location(name, file)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)  # `dataclass` and `pickle` look a module up by its name.
    try:
        with beside(file):
            exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        del sys.modules[name]
        if isinstance(error, KeyboardInterrupt):
            raise
        guard = ""
        if isinstance(error, SystemExit):
            guard = '\nPut the code that runs it as a script under `if __name__ == "__main__":`.'
        raise UserCodeError(f"{file} could not be imported.\n{user_traceback(error)}{guard}") from None
    return module


def _check_not_hidden(file: Path, digests: dict[str, str]) -> None:
    """`import prompts` gives a module that is already loaded, such as Trimtab's own, and not the file beside."""
    for entry in {path.partition("/")[0] for path in digests} - {file.name}:
        name = entry.removesuffix(".py")
        loaded = None if name in _NEIGHBOURS else getattr(sys.modules.get(name), "__file__", None)
        if loaded and not Path(loaded).resolve().is_relative_to((file.parent / entry).resolve()):
            raise UserCodeError(
                f"{file} imports `{name}`, but would get {loaded}, which is already loaded. Rename "
                f"{file.parent / entry}."
            )


def _forget_stale_neighbours(file: Path, digests: dict[str, str]) -> None:
    """Python would otherwise reuse a module from before an edit, or one of the same name from another folder."""
    now = {
        path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): (file.parent / path, digest)
        for path, digest in digests.items()
        if path != file.name
    }
    if any(_NEIGHBOURS.get(name, own) != own for name, own in now.items()):
        for name in now.keys() & _NEIGHBOURS.keys():
            sys.modules.pop(name, None)
    _NEIGHBOURS.update({name: own for name, own in now.items() if name in _NEIGHBOURS or name not in sys.modules})
    invalidate_caches()


def function_digest(function: Callable[..., Any]) -> str:
    """For a function from Python: of its source, and of the numbers and texts that it was made with."""
    made_with: dict[str, Any] = {}
    while isinstance(function, partial):
        made_with |= {f"{len(made_with)} {key}": value for key, value in enumerate(function.args)}
        made_with, function = function.keywords | made_with, function.func
    routine: Any = inspect.unwrap(function)
    if not inspect.isroutine(routine):
        made_with |= getattr(routine, "__dict__", {})
        routine = type(routine).__call__
    if not (code := getattr(routine, "__code__", None)):
        return xxhash.xxh3_128_hexdigest(ascii(getattr(routine, "__qualname__", "")).encode())
    for name, cell in zip(code.co_freevars, routine.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            made_with[name] = cell.cell_contents
    # What it assigns to, such as a count of its calls, is state and no setting.
    state = {step.argval for step in dis.get_instructions(code) if step.opname in ("STORE_ATTR", "STORE_DEREF")}
    values = [*(value for name, value in made_with.items() if name not in state), *(routine.__defaults__ or ())]
    try:
        values.append(inspect.getsource(code).strip())
    except (OSError, SyntaxError):  # It was typed at the prompt.
        values += [code.co_code.hex(), *code.co_names, *code.co_consts]
    return xxhash.xxh3_128_hexdigest(ascii([v for v in values if isinstance(v, str | int | float)]).encode())
