"""A run's identity: all that decides its weights, which is its data, most settings, and the user's code."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import MISSING, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from wdd.config.flags import Flags
from wdd.config.run import RunConfig
from wdd.runs.code import Code, code_of, files_in


@dataclass(frozen=True)
class Identity:
    """Two runs are the same run if these agree.

    Attributes:
        code: None for a run of format 1, which has no record of its code.
        harmless_edits: The changes to `code` that the user has declared to change no result.
    """

    settings: Flags
    data_fingerprint: str
    code: Code | None
    harmless_edits: list[dict[str, str | None]] = field(default_factory=list)

    @classmethod
    def of(cls, config: RunConfig, data_fingerprint: str, ranks: int = 1) -> Self:
        """Call it once the config's classes are imported. `ranks` is above 1 where their number matters."""
        opens_no_files = str(config.model.network).startswith(("wdd.", "torchvision."))
        code = code_of(config.named_code) | files_in({} if opens_no_files else config.model.network_args)
        return cls(config.settings | ({"ranks": ranks} if ranks > 1 else {}), data_fingerprint, code)

    def settings_digest(self, defaults: Flags) -> str:
        """Defaults are left out, so that a release with a new option gives old runs their old digests."""
        chosen = {
            flag: _comparable(value) for flag, value in self.settings.items() if value != defaults.get(flag)
        }
        return digest([self.data_fingerprint, chosen])

    def digest(self, defaults: Flags) -> str:
        return with_code(self.settings_digest(defaults), self.code)

    def changed_settings(self, stored: "Identity", defaults: Flags) -> list[str]:
        """A line for each setting in which this differs from a stored run."""
        lines = []
        for flag in self.settings | stored.settings:
            default = _NOT_FLAGS.get(flag, defaults.get(flag))
            if default is MISSING or flag.startswith("model.network_args."):
                default = None if stored.code is None else "not given"  # format 1 did not store a null
            now, before = self.settings.get(flag, default), stored.settings.get(flag, default)
            if _comparable(now) == _comparable(before) or (flag == "ranks" and stored.code is None):
                continue
            if flag == FORMAT_1_MATHEMATICS:
                lines.append(f"wdd 0.1.0 {before}. It can be tested, but not continued")
            elif flag == "schedule.shape" and stored.code is None and (now, before) == ("cosine", "constant"):
                lines.append("wdd 0.1.0 held its learning rate constant, as --schedule.shape constant does")
            elif flag == "ranks":
                lines.append(
                    f"the number of processes is {now}, but was {before}, which changes the training"
                )
            else:
                lines.append(f"--{flag} is {now}, but was {before}")
        return lines

    def edited_since(self, stored: "Identity", harmless: Collection[str] = ()) -> list[str]:
        """The files and packages that differ from a stored run's, less those declared `harmless`."""
        if self.code is None or stored.code is None:
            return []
        changed = [name for name in stored.code | self.code if stored.code.get(name) != self.code.get(name)]
        return [name for name in changed if not any(_is_same_file(name, given) for given in harmless)]

    def continuing(self, stored: "Identity") -> Self:
        """This identity, for a stored run that goes on under it. Any edit since then is noted as harmless."""
        if self.code is None or stored.code is None:
            return replace(self, code=None)
        edits = [
            {"file": name, "from": stored.code.get(name), "to": self.code.get(name)}
            for name in self.edited_since(stored)
        ]
        return replace(self, harmless_edits=[*stored.harmless_edits, *edits])


# A setting of format 1 runs only, which says what that release did differently.
FORMAT_1_MATHEMATICS = "format_1_mathematics"
_NOT_FLAGS: Flags = {"ranks": 1, FORMAT_1_MATHEMATICS: None}


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def with_code(identity: str, code: Code | None) -> str:
    """The digest of a run's settings and data, followed by one of its code if it has any of its own."""
    of_settings = identity.partition("-")[0]
    return f"{of_settings}-{digest(code)[:8]}" if code else of_settings


def _is_same_file(recorded: str, given: str) -> bool:
    parts = Path(recorded).parts
    return recorded == given or Path(given).resolve().parts[-len(parts) :] == parts


def _comparable(value: Any) -> Any:
    """1 and 1.0 are one setting, and so are two floats that differ only by rounding."""
    if isinstance(value, list | tuple):
        return [_comparable(element) for element in value]
    return f"{value:.12g}" if type(value) in (int, float) else value
