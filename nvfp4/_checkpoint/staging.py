"""Fills a folder with a whole checkpoint or not at all, and never overwrites."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DRAFTS = ".partial"


def refuse_occupied(folder: Path) -> None:
    if os.path.lexists(folder) and not (folder.is_dir() and not os.listdir(folder)):
        raise FileExistsError(f"{folder} exists and is not an empty folder, and nothing is overwritten")


class Staging:
    """Drafts lie in a hidden folder under names that no reader takes, so even a killed process leaves no checkpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._count = folder, 0
        self.published: list[Path] = []

    def new_draft(self) -> Path:
        self._count += 1
        return self.folder / _DRAFTS / str(self._count)

    def publish(self, drafts: dict[str, Path]) -> None:
        """Gives each its name, in order, once all are on the disk."""
        mode = (self.folder / _DRAFTS).stat().st_mode & 0o666  # by the user's umask, which safetensors ignores
        for draft in drafts.values():
            draft.chmod(mode)
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        for name, draft in drafts.items():
            target = self.folder / name
            if os.path.lexists(target):
                raise FileExistsError(f"{target} has appeared meanwhile, and nothing is overwritten")
            self.published += _make_folders(target.parent)
            self.published.append(target)
            draft.rename(target)


def _make_folders(folder: Path) -> list[Path]:
    """Returns those that were missing, outermost first."""
    missing = [path for path in (*reversed(folder.parents), folder) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    return missing


@contextmanager
def staged(folder: Path) -> Iterator[Staging]:
    """After any failure, all that was made is removed."""
    refuse_occupied(folder)
    staging = Staging(folder)
    staging.published += _make_folders(folder)
    (folder / _DRAFTS).mkdir()  # which fails for all but one of several writers
    try:
        yield staging
        (folder / _DRAFTS).rmdir()
    except BaseException:
        shutil.rmtree(folder / _DRAFTS, ignore_errors=True)
        for path in reversed(staging.published):
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()
        raise
