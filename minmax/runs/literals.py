"""Values of settings and notebook parameters, as the command line spells them."""

import ast
import re
from typing import Any

from minmax.runs.seeds import find_ambiguous_number, suggest_spellings


def parse_literal(text: str) -> Any:
    """Parse a number, numbers with commas, true, false or none. Other text is returned in lower case."""
    if number := find_ambiguous_number(text):
        raise ValueError(f"{number!r} in {text!r} is ambiguous. {suggest_spellings(number)} for several")
    try:
        parsed = ast.literal_eval(text.strip().capitalize())
    except (ValueError, SyntaxError, TypeError):
        return text.lower()
    is_sequence = isinstance(parsed, list | tuple)
    items = list(parsed) if is_sequence else [parsed]
    if not re.search(r"\.000(?![\de])", text):  # 50.000 may mean 50000, so it must not become the count 50
        items = [_convert_to_count(item) for item in items]
    return tuple(items) if is_sequence else items[0]


def _convert_to_count(value: Any) -> Any:
    """Convert a float such as 1e3 to an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() and 10 <= value < 1e15 else value
