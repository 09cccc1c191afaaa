"""Fills a folder with a whole checkpoint or not at all, and never overwrites."""

import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DRAFTS = ".partial"
_NAMES_SHOWN = 3


def refuse_occupied(folder: Path) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise FileExistsError(f"{folder} exists and is not a folder, and nothing is overwritten")
    if folder.is_dir() and (names := sorted(os.listdir(folder))):
        shown = ", ".join(names[:_NAMES_SHOWN])
        if len(names) > _NAMES_SHOWN:
            shown += f" and {len(names) - _NAMES_SHOWN} more"
        message = f"{folder} holds {shown}, and nothing is overwritten"
        if _DRAFTS in names:
            drafts = folder / _DRAFTS
            message += f"; {drafts} is from a write that is still running, or that was killed and can be deleted"
        raise FileExistsError(message)


class Staging:
    """Holds a checkpoint's files as drafts until all are written.

    Drafts lie in a hidden folder, under names that no reader opens, so even a killed process leaves no checkpoint.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._count = folder, 0
        self.published: list[Path] = []

    def new_draft(self) -> Path:
        self._count += 1
        return self.folder / _DRAFTS / str(self._count)

    def publish(self, drafts: dict[str, Path]) -> None:
        """Flushes all the drafts to the disk, and then renames each to its final name, in order."""
        # This applies the user's umask, which safetensors ignores.
        mode = (self.folder / _DRAFTS).stat().st_mode & 0o666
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
    """Creates a folder and its parents, and returns those that were missing, outermost first."""
    missing = [path for path in (*reversed(folder.parents), folder) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    return missing


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Delays death by SIGTERM or SIGHUP until the block has cleaned up, as it would for Ctrl-C."""
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        if not received:  # `timeout` signals twice, and the second must not interrupt the cleanup.
            received.append(number)
            raise SystemExit(128 + number)

    # A handler that the program or nohup has set is left alone. Only the main thread can set handlers.
    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    taken = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, unwind)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def staged(folder: Path) -> Iterator[Staging]:
    """Yields a `Staging` for a new or empty folder. After any failure, everything that it made is removed."""
    refuse_occupied(folder)
    staging = Staging(folder)
    with _unwinding_on_signals():
        staging.published += _make_folders(folder)
        (folder / _DRAFTS).mkdir()  # If several writers race, this fails for all but one.
        try:
            yield staging
            (folder / _DRAFTS).rmdir()
        except BaseException:
            shutil.rmtree(folder / _DRAFTS, ignore_errors=True)
            for path in reversed(staging.published):
                with suppress(OSError):
                    if path.is_dir():
                        path.rmdir()
                    else:
                        path.unlink()
            raise
