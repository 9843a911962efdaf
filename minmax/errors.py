"""The exit statuses of commands, and the error that they print without a traceback."""

import difflib
from collections.abc import Iterable

FAILED, BAD_INPUT, UNFINISHED = 1, 2, 3  # UNFINISHED: the --minutes timeout expired


class UserError(Exception):
    """An error that the user can correct. The message gives the cause and the remedy."""


def resolve_name(kind: str, name: str, known_names: Iterable[str]) -> str:
    """Return the known name that equals `name` up to case, - and _, or raise a `UserError` with a hint."""
    names = {option.lower().replace("_", "-"): option for option in known_names}
    normalized = name.strip().lower().replace("_", "-")
    if normalized in names:
        return names[normalized]
    matches = difflib.get_close_matches(normalized, names, 1)
    hint = f" Did you mean {names[matches[0]]!r}?" if matches else ""
    raise UserError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names.values())}.")
