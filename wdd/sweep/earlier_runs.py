"""Finding the runs in a sweep's folder that other code than today's has trained, and moving them aside."""

from collections.abc import Collection
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from wdd.decay.wording import count as counted
from wdd.decay.wording import line
from wdd.errors import InputError, require
from wdd.runs.folder import RunFolder, read_plan, write_plan
from wdd.runs.identity import Identity
from wdd.sweep.plan import Planned
from wdd.training.resume.checkpoint_io import identity_in, read_checkpoint
from wdd.training.resume.folder import edit_refusal


class Earlier(NamedTuple):
    """A stored run that differs from what the sweep would train today.

    Attributes:
        now: Its identity under today's code.
        edited: The files that have changed, less those declared harmless.
        changed: How an earlier release trained it differently.
    """

    folder: RunFolder
    now: Identity
    edited: list[str]
    changed: list[str]

    @property
    def is_outdated(self) -> bool:
        return bool(self.edited or self.changed)


def in_known_folders(plan: list[Planned], sweep_dir: Path) -> list[Planned]:
    """A run keeps the folder that it was first given, even if the study now labels it otherwise."""
    names = [run.folder for run in read_plan(sweep_dir)[1]] + [path.name for path in sweep_dir.glob("*")]
    known = {name.rpartition(",")[2]: name for name in names}
    taken = {planned.run.digest for planned in plan}

    def placed(planned: Planned) -> Planned:
        name = known.get(planned.run.digest)
        if not name and (old := _format_1_digest(planned)) in known and old not in taken:
            stored = _stored_identity(RunFolder(sweep_dir / known[old]))
            name = (
                known[old]
                if stored and not planned.identity.changed_settings(stored, planned.defaults)
                else None
            )
        return (
            planned._replace(run=planned.run._replace(path=planned.run.path.with_name(name)))
            if name
            else planned
        )

    return list(map(placed, plan))


def _format_1_digest(planned: Planned) -> str:
    """Format 1 left the spacing of evaluations out of the digest that names a folder."""
    settings = planned.identity.settings
    without = {flag: settings[flag] for flag in settings if flag != "trainer.check_val_every_n_epoch"}
    if len(without) == len(settings):
        return planned.run.digest
    return replace(planned.identity, settings=without).settings_digest(planned.defaults)


def earlier_runs(plan: list[Planned], sweep_dir: Path, harmless: Collection[str]) -> list[Earlier]:
    """The stored runs that today's code did not train. Those outside the plan count: a report reads them."""
    found = []
    by_name = {planned.run.path.name: planned for planned in plan}
    today = {name: digest for planned in plan for name, digest in (planned.identity.code or {}).items()}
    for folder in map(RunFolder, sorted(sweep_dir.glob("*,*"))):
        if not (stored := _stored_identity(folder)):
            continue
        if planned := by_name.get(folder.path.name):
            now, changed = planned.identity, planned.identity.changed_settings(stored, planned.defaults)
        else:
            code = {name: today.get(name, digest) for name, digest in (stored.code or {}).items()}
            now, changed = replace(stored, code=code), []
        if changed or now.edited_since(stored):
            found.append(Earlier(folder, now, now.edited_since(stored, harmless), changed))
    return found


def _stored_identity(folder: RunFolder) -> Identity | None:
    if folder.has_ended:
        return folder.read_result().as_identity()
    try:
        return identity_in(read_checkpoint(folder.checkpoint))
    except (InputError, FileNotFoundError):  # there is none, or its worker will report the damage
        return None


def require_up_to_date(runs: list[Earlier], sweep_dir: Path) -> None:
    if edited := [run for run in runs if run.edited]:
        files = dict.fromkeys(name for run in edited for name in run.edited)
        how = f"add --run_again, which moves the earlier runs to {_aside(sweep_dir)}"
        raise InputError(edit_refusal(files, f"{counted(len(edited), 'run')} in {sweep_dir}", how))
    changed = [run for run in runs if run.changed]
    require(
        not changed,
        f"an earlier wdd trained {counted(len(changed), 'run')} in {sweep_dir} differently: "
        f"{changed and changed[0].changed[0]}.\nAdd --run_again, which moves them to {_aside(sweep_dir)}",
    )


def bring_up_to_date(runs: list[Earlier], sweep_dir: Path) -> None:
    """Move outdated runs aside, and record in the others' results that their edits were harmless."""
    for run in runs:
        try:
            with run.folder.lock():
                if run.is_outdated:
                    _aside(sweep_dir).mkdir(exist_ok=True)
                    # With an empty plan in it, a report takes the folder for a study of its own.
                    write_plan(_aside(sweep_dir), str(read_plan(sweep_dir)[0]), [])
                    places = (_aside(sweep_dir) / f"{run.folder.path.name},{number}" for number in count())
                    run.folder.path.rename(next(place for place in places if not place.exists()))
                elif run.folder.has_ended:
                    run.folder.write_result(run.folder.read_result().with_code_of(run.now))
        except Timeout:
            raise InputError(
                f"another process is training in {run.folder.path}, with the earlier code"
            ) from None
    if moved := sum(run.is_outdated for run in runs):
        print(line("moved", f"{counted(moved, 'earlier run')} to {_aside(sweep_dir)}"))


def _aside(sweep_dir: Path) -> Path:
    return sweep_dir.with_name(f"{sweep_dir.name}_earlier")
