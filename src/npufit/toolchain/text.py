"""A tool's console output as it reaches us: captured, saved by any editor, wrapped by an IDE or pasted into a forum."""

import html
import re

from npufit.text import without_colours

LONGEST_LINE = 1000  # patterns see no more of a line, which keeps them quick
_LAST_LINES = 5000  # searched for the cause of a failure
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
_TROUBLE = re.compile(
    r"error|fatal|abort|assert|fail|(?<!de)fault|exception|panic|crash|mismatch|invalid|wrong|cannot|\bbug\b"
    r"|unsupported|not (implemented|supported)",
    re.IGNORECASE,
)
# What a wrapper prints after any failure at all.
_GENERIC = re.compile(
    r"^g?make(\[\d+\])?:|non-zero exit|exit(ed with)? (status|code)|^ninja:|^Traceback|\bwarn(ing)?\b", re.IGNORECASE
)
_END_OF_TRACEBACK = re.compile(r"[\w.]+(Error|Exception)\b")


def log_pattern(text: str) -> re.Pattern[str]:
    """Any letter case, and only ASCII digits."""
    return re.compile(text, re.IGNORECASE | re.ASCII)


def last_match(pattern: re.Pattern[str], text: str) -> str:
    """The one group of `pattern` that took part in its last match, or nothing."""
    matches = pattern.findall(text)
    return "".join(matches[-1]) if matches else ""


def tidy(text: str) -> str:
    """Only what the tool printed: no colours, progress bars, log prefixes or blank lines, and single spaces."""
    text = _MARKUP.sub("\n", _PROGRESS.sub("\n", without_colours(text)))
    text = _ESCAPED.sub(r"\1", _ENTITY.sub(lambda found: html.unescape(found[0]), text))
    for old, new in (_TYPOGRAPHY | _INVISIBLE).items():
        text = text.replace(old, new)
    text = _PREFIX.sub("", "\n".join(" ".join(line.split()) for line in text.splitlines()))
    return "\n".join(filter(None, map(str.strip, text.split("\n"))))


def lines_of(log: str) -> list[str]:
    """The end of a log that we captured ourselves."""
    lines = (without_colours(line[:LONGEST_LINE]).strip() for line in log.splitlines()[-_LAST_LINES:])
    return [line for line in lines if line]


def telling_line(lines: list[str], *, is_cut_short: bool = False) -> str:
    """The last line that says what went wrong, rather than only that something did.

    The last words of a program that was cut short by a signal mean nothing, unless they speak of trouble.
    """
    specific = [line for line in lines if not _GENERIC.search(line)]
    trouble = [line for line in specific if _TROUBLE.search(line)]
    detailed = [line for line in trouble if len(line.split()) > 2]
    if trouble and _END_OF_TRACEBACK.match(trouble[-1]):  # however short it is
        return trouble[-1]
    return next(reversed(detailed or trouble or ([] if is_cut_short else specific)), "")
