"""The errors that are the user's to fix, as opposed to faults in qtool."""

import difflib
from collections.abc import Callable, Iterable

_MOST_LISTED = 4


class InputError(Exception):
    """Bad usage or input. The message gives the subject, the fact and the remedy."""

    def __init__(self, subject: object, fact: str, remedy: str) -> None:
        super().__init__(f"{subject}: {fact}; {remedy}")
        self.subject, self.fact, self.remedy = str(subject), fact, remedy


# Gets the error for a setting that does not apply to a model. Another model of its folder may take that setting.
Refuse = Callable[[InputError], None]


def refuse(error: InputError) -> None:
    raise error


def nearest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """Return a remedy for a word that is not among the choices: the closest one, `otherwise`, or a list."""
    options = sorted(set(choices))
    by_lower_case = {option.lower(): option for option in options}
    if close := difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5):
        return f"did you mean '{by_lower_case[close[0]]}'?"
    return otherwise or f"choose from {', '.join(options[:12])}{', ...' if len(options) > 12 else ''}"


def listed(names: Iterable[str], quote: str = "'") -> str:
    """Join the first few names, so that a message stays one readable line."""
    names = [f"{quote}{name}{quote}" for name in names]
    rest = len(names) - _MOST_LISTED
    return f"{', '.join(names[:_MOST_LISTED])} and {rest} more" if rest > 1 else ", ".join(names)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: object) -> str:
    """Return the text with its control characters escaped, so that a name cannot break a line or steer a terminal."""
    text = str(text)
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def file_size(count: int) -> str:
    unit, size = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6)) if count >= s), ("kB", 1e3))
    return f"{count / size:.1f} {unit}"
