"""Replaces the files of a checkpoint in a folder, so that a failed write loses nothing."""

import contextlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxkv.models.checkpoint.hub import matching

_CONFIG = "config.json"  # Nothing loads without it, so it is first to go and last to come.


@contextlib.contextmanager
def replacing(folder: Path, outdated: Sequence[str], misleading: Sequence[str]) -> Iterator[Path]:
    """An empty draft, whose files go into `folder` once all are safely on disk.

    Args:
      folder: It is made if need be. It may be a mount point, so the draft lies within it.
      outdated: Patterns of the old files that are deleted even if no new one has their name.
      misleading: Patterns of the old files that go into a subfolder if no new one has their name.
    """
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    draft, old = scratch / "new", scratch / "old"
    try:
        draft.mkdir()
        yield draft
        new = matching(draft, ["**/*"])
        for name in new:
            with (draft / name).open("r+b") as file:
                os.fsync(file.fileno())
        replaced = {name for name in new if (folder / name).is_file()}
        replaced.update(matching(folder, outdated))
        strays = [name for name in matching(folder, misleading) if name not in replaced]
        aside = folder / scratch.name.replace(".saving", "replaced")
        _move_all_or_none(
            [(folder / name, old / name) for name in sorted(replaced, key=_CONFIG.__ne__)]
            + [(folder / name, aside / name) for name in strays]
            + [(draft / name, folder / name) for name in sorted(new, key=_CONFIG.__eq__)]
        )
    except BaseException:
        if not matching(old, ["**/*"]):  # Or they could not be put back, and are the only copy.
            shutil.rmtree(scratch, ignore_errors=True)
        with contextlib.suppress(OSError):
            for path in made:
                path.rmdir()
        raise
    shutil.rmtree(scratch, ignore_errors=True)
    if strays:
        message = f"moved {', '.join(strays)} to {aside}, as they are no part of the saved model"
        warnings.warn(message, stacklevel=5)


def _move_all_or_none(moves: Sequence[tuple[Path, Path]]) -> None:
    def undo(source: Path, target: Path) -> None:
        if not os.path.lexists(source):
            os.replace(target, source)

    with contextlib.ExitStack() as undoing:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            undoing.callback(undo, source, target)  # First, as an interrupt may come at any point.
            os.replace(source, target)
        undoing.pop_all()
