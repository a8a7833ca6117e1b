"""How plans, reports and diagrams write amounts and text."""


def format_bytes(count: int) -> str:
    """As "512 B" or "1.5 MiB"."""
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def visible(text: str) -> str:
    """Spells out control characters, which XML forbids and a terminal obeys."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def first_line_of(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def root_cause(error: BaseException) -> str:
    """The first line of the error that it all began with."""
    return root_cause(error.__cause__) if error.__cause__ else first_line_of(error)
