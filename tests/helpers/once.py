"""Files that are slow to make, and that all the processes of a test run share."""

import fcntl

folder = None  # which conftest.py sets


def made_once(name, make):
    """Returns the path of a file or folder. The first process to ask writes it with make(path), while others wait."""
    path, done = folder / name, folder / f"{name}.done"
    with open(folder / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            make(path)
            done.touch()
    return path
