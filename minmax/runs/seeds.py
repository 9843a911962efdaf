"""Lists of seeds, as the command line spells them."""

import re

from minmax.errors import UserError

MAX_SEED_COUNT, MAX_SEED = 10_000, 2**32 - 1


def find_ambiguous_number(text: str) -> str | None:
    """Find digits that read both as one number with a thousands separator and as a list.

    Examples are "1,000", "1 024" and "0-2,500", but not "100,200" or "0-4,100-104".
    """
    zero_padded_group = r"(?<![\d.eE])[1-9]\d{0,2}(,\d{3})*(,|,?\s+)0\d\d(?!\d)(,\d{3})*"
    four_digits = r"(?<![\d.,])(?<![eE][-+])(?<![eE])[1-9],\d{3}(?!\d|,\d{3}(?!\d))"
    if match := re.search(zero_padded_group, text):
        return match[0]
    for match in re.finditer(four_digits, text):
        is_between_ranges = text[: match.start()].endswith("-") and text[match.end() :].startswith("-")
        if not is_between_ranges:
            return match[0]
    return None


def suggest_spellings(number: str) -> str:
    """Spell an ambiguous `number` as one number and as a list, for an error message."""
    groups = re.findall(r"\d+", number)
    return f"Write {''.join(groups)} for one number, or '{', '.join(str(int(group)) for group in groups)}'"


def parse_seeds(text: str) -> list[int]:
    """Parse integers and inclusive ranges, such as "0-4, 9", into distinct seeds in the given order."""
    normalized = re.sub(r"\s*[-–]\s*", "-", text).strip(", \t")
    if number := find_ambiguous_number(normalized):
        hint = f"{suggest_spellings(number)} for separate seeds"
        raise UserError(f"{number!r} in the seed list {text!r} is ambiguous. {hint}.")
    seeds: dict[int, None] = {}
    for part in re.split(r"[,\s]+", normalized):
        match = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10}))?", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last <= MAX_SEED:
            raise UserError(
                f"Cannot read {part!r} in the seed list {text!r}. Write integers from 0 to "
                f"{MAX_SEED} and rising ranges, such as 0-19 or 0-4,9."
            )
        if len(seeds) + last - first >= MAX_SEED_COUNT:
            raise UserError(f"The seed list {text!r} exceeds the limit of {MAX_SEED_COUNT:,} seeds.")
        seeds |= dict.fromkeys(range(first, last + 1))
    return list(seeds)


def format_seeds(seeds: list[int]) -> str:
    """Return the shortest list of ranges that `parse_seeds` reads as `seeds`, in ascending order."""
    members = set(seeds)
    firsts = sorted(seed for seed in members if seed - 1 not in members)
    lasts = sorted(seed for seed in members if seed + 1 not in members)
    ranges = [f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)]
    return (", " if find_ambiguous_number(",".join(ranges)) else ",").join(ranges)
