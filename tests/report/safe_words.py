"""Keep topodiag/report/safe_words.txt complete: `python -m tests.report.safe_words` adds what it lacks."""

import ast
import re
from pathlib import Path

import topodiag
from topodiag.report.redaction import TOKEN, WORD

PACKAGE = Path(topodiag.__file__).parent
LIST = PACKAGE / "report" / "safe_words.txt"
NEVER_IN_A_RESULT = ("re", "_log", "logging")
"""The arguments of these objects' methods are patterns and log lines."""


def words_of_messages(package=PACKAGE):
    """Return the words of every string that could reach a result. Those with digits are examples of names."""
    files = (file for file in package.rglob("*.py") if file.parent.name != "report" or file.name == "spec.py")
    text = " ".join(text for file in files for text in _strings(ast.parse(file.read_bytes()))).lower()
    words = set(WORD.findall(text))
    # A flag is recorded as its words, joined by underscores.
    words.update(word for flag in re.findall(r"--([a-z-]+)", text) for word in flag.split("-") if word)
    for token in (match[0].strip(".") for match in TOKEN.finditer(text)):
        if "/" in token and WORD.search(token):  # of an absolute path, redaction keeps only the end
            words.add(token[token.rstrip("/").rindex("/") :] if token.startswith("/") else token)
    return {word for word in words if not re.search(r"\d", word)}


def _strings(node):
    match node:
        case ast.Constant(value=str(text)):
            yield text
        case ast.Expr(value=ast.Constant()) | ast.keyword(arg="help" | "metavar"):
            pass
        case ast.Assign(targets=[ast.Name(id="__all__")]):
            pass
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name))) if name in NEVER_IN_A_RESULT:
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _strings(child)


def listed():
    """Return the list's comments, and its words."""
    lines = LIST.read_text("utf-8").splitlines()
    comments = [line for line in lines if line.startswith("#")]
    return comments, set(lines) - {"", *comments}


if __name__ == "__main__":
    comments, words = listed()
    added = words_of_messages() - words
    LIST.write_text("\n".join([*comments, *sorted(words | added)]) + "\n", "utf-8")
    print(
        f"Added {len(added)}. Check that none is the name of a site, a person or a machine:", *sorted(added)
    )
