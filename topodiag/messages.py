"""Helpers for text that users read: counted nouns, and names that cannot act on a terminal."""


def counted(number: int, noun: str) -> str:
    """Return `1 cable`, `1,074 cables` or `2 switches`."""
    ending = "es" if noun.endswith(("ch", "s")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else ending}"


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or start a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
