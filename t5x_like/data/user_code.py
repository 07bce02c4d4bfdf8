"""Imports users' own Python: configs, grids, Tasks and objectives."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from t5x_like.errors import UserError


def load_module(path_or_name: str | Path) -> ModuleType:
    """Imports a .py file or a module once. A file can import its neighbours; a name may be in the current folder."""
    name = str(path_or_name)
    path = Path(name).expanduser()
    is_file = name.endswith(".py") or len(path.parts) > 1
    if is_file and not path.is_file():
        raise UserError(f"There is no Python file at {name}. Check the path.")
    folder = str(path.resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # Last, so that users' files cannot hide installed packages.
    importlib.invalidate_caches()
    try:
        return _load_file(path.resolve()) if is_file else importlib.import_module(name)
    except UserError:
        raise
    except Exception as error:
        if not is_file and isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UserError(
                f"There is no module named '{name}'. Install it, or give the path of a .py file."
            ) from error
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at {own[0].filename}, line {own[0].lineno}" if own else ""
        raise UserError(
            f"Loading {name} failed{place}: {type(error).__name__}: {error}. Mend it and try again."
        ) from error


def _load_file(path: Path) -> ModuleType:
    # Under its own name where `import` would find this very file, so that both ways run it only once.
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() and path.stem != "__main__" else None
    name = f"_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules and found and found.origin and Path(found.origin).resolve() == path:
        name = path.stem
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__, module.__spec__ = str(path), importlib.util.spec_from_file_location(name, path)
        try:
            # Compiled afresh: a bytecode cache misses an edit made within the same second.
            exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
