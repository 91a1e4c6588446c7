"""A vendor's console output as it reaches us: saved by any editor, wrapped by an IDE or pasted into a forum."""

import html
import re

_COLOURS = re.compile(r"(?:\x1b|\\x1b|\\033|\^\[|\u241b|\ufffd)?\[[\d;]{1,20}m|\x1b\[[\d;?]{0,20}[A-Za-z]")
_PROGRESS = re.compile(r"PASS: *\d+%\|[^|\n]{0,80}\| *\d+/\d+ \[[^\]\n]{0,60}\]")
# Quote marks of mail and forums, then a time stamp with what loggers put after it.
_PREFIX = re.compile(
    r"^(?:> ?){0,9}"
    r"(?:\[?(?:\d{4}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d[.,\d]{0,10}Z?\]? ?(?:\[[A-Z]+\] ?)?(?:\w{1,40}:\d+ - ?)?)?",
    re.MULTILINE,
)
_ENTITY = re.compile(r"&(?:[lg]t|amp|quot|nbsp|#\d{1,5});")
_MARKUP = re.compile(r"<br ?/?>|</?(?:p|pre|code|div)>", re.IGNORECASE)
_ESCAPED = re.compile(r"\\([_*|\[\]>#-])")  # Markdown
_TYPOGRAPHY = {
    "\u2014": "---",
    "\u2013": "--",
    "\u2192": "->",
    "\u2018": "'",
    "\u2019": "'",
    "\u201c": '"',
    "\u201d": '"',
}
_INVISIBLE = dict.fromkeys("\ufeff\u200b\x00", "")


def tidy(text: str) -> str:
    """Only what the tool printed: no colours, progress bars, log prefixes or blank lines, and single spaces."""
    text = _MARKUP.sub("\n", _PROGRESS.sub("\n", _COLOURS.sub("", text)))
    text = _ESCAPED.sub(r"\1", _ENTITY.sub(lambda found: html.unescape(found[0]), text))
    for old, new in (_TYPOGRAPHY | _INVISIBLE).items():
        text = text.replace(old, new)
    text = _PREFIX.sub("", "\n".join(" ".join(line.split()) for line in text.splitlines()))
    return "\n".join(filter(None, map(str.strip, text.split("\n"))))
