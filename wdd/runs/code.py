"""A record of the user's own code in a run: a digest of each local file, and each package's version.

Comments, docstrings and formatting do not count. Neither do wdd and the libraries that it is built on, whose
versions a result lists apart.
"""

import ast
import hashlib
import importlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

import psutil

from wdd.errors import InputError

Code = dict[str, str]

_FOUNDATIONS = {"wdd", "torch", "torchvision", "torchmetrics", "lightning", "numpy", *sys.stdlib_module_names}
_PACKAGE_FOLDERS = {"site-packages", "dist-packages", Path(sysconfig.get_path("purelib")).name}
# Python runs a module as it was when imported, so a module's digest is kept until it is reloaded.
_READ_WHEN_LOADED: dict[str, tuple[ModuleSpec, str, list[str]]] = {}


def code_of(paths: Collection[str]) -> Code:
    """The record of the classes and functions at these import paths, and of all that their files import."""
    in_main = [path for path in paths if path.startswith(("__main__.", "__main__:"))]
    code = {path: _digest(_source_in_main(path)) for path in in_main}
    for spec in _modules_used_by(paths):
        if _is_installed(spec):
            code |= _versions(spec.name.partition(".")[0])
        elif spec.origin:
            depth = spec.name.count(".") + 1 + (spec.submodule_search_locations is not None)
            code["/".join(Path(spec.origin).parts[-depth:])] = _read(spec)[0]
    return dict(sorted(code.items()))


def reload_edited(paths: Collection[str]) -> bool:
    """Import the user's files afresh if one may have been edited since its import, and say whether it was.

    In a notebook, Python would otherwise run the old code while the record showed the new.
    """
    local = [spec for spec in _modules_used_by(paths) if spec.origin and not _is_installed(spec)]
    loaded, started = [spec for spec in local if spec.name in sys.modules], psutil.Process().create_time()
    if all(Path(str(spec.origin)).stat().st_mtime < started for spec in loaded):
        return False
    for spec in loaded:
        if spec.cached:  # Python would trust it after an edit within the same second
            Path(spec.cached).unlink(missing_ok=True)
        importlib.reload(sys.modules[spec.name])
    return True


def files_in(arguments: Any) -> Code:
    """A digest of each file that a network's arguments name, such as the weights that it starts from.

    A folder stands for the files directly in it.
    """
    if isinstance(arguments, dict | list):
        parts = arguments.values() if isinstance(arguments, dict) else arguments
        return {name: digest for part in parts for name, digest in files_in(part).items()}
    if not isinstance(arguments, str) or not os.path.exists(arguments):  # noqa: PTH110  (it takes any text)
        return {}
    path = Path(arguments)
    files = sorted(path.iterdir()) if path.is_dir() and not path.samefile(".") else [path]
    return {
        str(file): _file_digest(file.resolve(), file.stat().st_mtime_ns) for file in files if file.is_file()
    }


def _modules_used_by(paths: Iterable[str], seen: set[str] | None = None) -> Iterator[ModuleSpec]:
    """Each module once, after the modules that it imports."""
    seen = set() if seen is None else seen
    for spec in (spec for path in paths for spec in _modules_along(path.replace(":", "."))):
        if spec.name not in seen:
            seen.add(spec.name)
            if spec.origin and not _is_installed(spec):
                yield from _modules_used_by(_read(spec)[1], seen)
            yield spec


def _modules_along(path: str) -> Iterator[ModuleSpec]:
    """For a.b.C, the modules a and a.b. Nothing is imported."""
    top, *rest = path.split(".")
    spec = None if top in _FOUNDATIONS or top in ("", "__main__") else _find_top(top)
    for name in rest:
        if spec is None or spec.submodule_search_locations is None or _is_installed(spec):
            break
        yield spec
        full = f"{spec.name}.{name}"
        spec = _loaded(full) or PathFinder.find_spec(full, list(spec.submodule_search_locations))
    if spec:
        yield spec


def _find_top(name: str) -> ModuleSpec | None:
    return _loaded(name) if name in sys.modules else find_spec(name)


def _loaded(name: str) -> ModuleSpec | None:
    return getattr(sys.modules.get(name), "__spec__", None)


def _is_installed(spec: ModuleSpec) -> bool:
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return any(_PACKAGE_FOLDERS & set(Path(place).parts) for place in places)


@cache
def _versions(package: str) -> Code:
    return {name: metadata.version(name) for name in _distributions().get(package, [])}


_distributions = cache(metadata.packages_distributions)


def _read(spec: ModuleSpec) -> tuple[str, list[str]]:
    """A module's digest, and the paths that it imports, also inside functions."""
    if (known := _READ_WHEN_LOADED.get(spec.name)) and known[0] is spec:
        return known[1:]
    path = Path(str(spec.origin))
    if path.suffix != ".py":
        return _file_digest(path, path.stat().st_mtime_ns), []
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}") from None
    _READ_WHEN_LOADED[spec.name] = (spec, _digest(tree), list(_imports(tree, spec.parent or "")))
    return _READ_WHEN_LOADED[spec.name][1:]


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _source_in_main(path: str) -> ast.AST:
    """The whole script, or in a notebook the one definition."""
    main = sys.modules["__main__"]
    try:
        return ast.parse(inspect.getsource(main if hasattr(main, "__file__") else getattr(main, path[9:])))
    except (OSError, TypeError, AttributeError):
        raise InputError(
            f"{path} has no source to record, so an edit to it would go unnoticed: put it in a file "
            "(in a notebook, with %%writefile), and name it by that file"
        ) from None


def _digest(tree: ast.AST) -> str:
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _does_nothing(statement)]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16]


def _does_nothing(statement: ast.stmt) -> bool:
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_text or isinstance(statement, ast.Pass)


@cache
def _file_digest(path: Path, modified: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
