"""Where an export goes. It appears whole or not at all, and never in the place of something else."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from homespun.errors import RunError, SettingsError


def require_free(out: Path, may_be_empty: bool = False) -> None:
    if out.exists() and not (may_be_empty and out.is_dir() and not any(out.iterdir())):
        raise SettingsError(f"{out} exists already. Choose another --out, or remove it first.")


@contextmanager
def workshop_for(out: Path) -> Iterator[Path]:
    """Gives a free path that becomes `out` if all goes well. What a killed export left there is cleared away."""
    aside = out.absolute().with_name(f".{out.absolute().name}.unfinished")
    try:
        (aside / "work").mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(aside / "lock").acquire(timeout=0)
    except filelock.Timeout:
        raise RunError(f"Another export is writing {out} just now.") from None
    except OSError as error:
        raise RunError(f"Cannot write {out}: {error.strerror}.") from error
    try:
        with lock:
            shutil.rmtree(aside / "work")
            (aside / "work").mkdir()
            yield (path := aside / "work" / "result")
            require_free(out, may_be_empty=path.is_dir())  # it may have been taken meanwhile
            if out.exists():
                out.rmdir()
            path.rename(out)
    except OSError as error:
        raise RunError(f"Cannot write {out}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(aside, ignore_errors=True)


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    with workshop_for(out) as folder:
        folder.mkdir()
        yield folder
