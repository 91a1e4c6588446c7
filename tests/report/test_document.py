"""The terminal and the page draw one document, and neither goes by its words."""

import json
import pickle
import re

import npufit
from npufit.report.document import PAGE, Alarm, Document, Field, NodeList, Note, Section, Table, Text, Verbatim, at_most
from npufit.report.html.page import render
from npufit.report.terminal import as_text
from tests.support import model

HOSTILE = "<b>\x1b[2J"
PROFILE = """[[rule]]
id = "toolchain-of-mine"
ops = ["Relu"]
kind = "crash"
message = "It stops."
evidence = "measured"
source = "{}"
"""


def page_of(document):
    return render("check", document, [], []).partition("<body>")[2].partition("<script")[0]


def test_without_verbose_the_terminal_cuts_lists_short_and_the_page_never_does():
    parts = [
        NodeList("at", ["a", "b", "c"], most=2),
        Field("source", "a long address", short="a site"),
        *at_most(1, [Text("first"), Text("second")], Text("and another")),
        Table(("op", "node"), [("Add", "n1"), ("Softmax", "n2")], most=1, more="and a row"),
        Text("a legend", shown_in=PAGE),
    ]
    document = Document(Section([Text("Answer")]), [Section([]), Section(parts, "Title", label_width=8)])
    start = ["Answer", "", "Title"]
    assert as_text(document).splitlines() == [
        *(*start, "  at:     a, b and 1 more", "  source: a site", "  first", "  and another"),
        *("  op   node", "  Add  n1", "  and a row"),
    ]
    assert as_text(document, verbose=True).splitlines() == [
        *(*start, "  at:     a, b, c", "  source: a long address", "  first", "  second"),
        *("  op       node", "  Add      n1", "  Softmax  n2"),
    ]
    page = page_of(document)
    assert all(words in page for words in ("a, b, c", "a long address", "second", "Softmax", "a legend"))
    assert not any(words in page for words in ("a site", "and another", "and a row"))


def test_the_page_goes_by_values_and_not_by_words():
    table = Table(("node",), [("cpu",), (Alarm("anything"),)])
    sections = [
        Section([Field("Note", "a field"), Note("an aside"), table], "CRASH of no kind"),
        Section([], "x", kind="slow"),
    ]
    cards, footer = page_of(Document(Section([]), sections)).split("<footer>")
    assert re.findall('class="filter" data-kind="(.*?)"', cards) == ["slow"]
    assert re.findall(r'<td class="bad">(\w+)', cards) == ["anything"]
    assert "a field" in cards and "an aside" in footer and "an aside" not in cards


def test_a_name_stays_text_in_every_kind_of_content():
    parts = [Text(HOSTILE), Field("a", HOSTILE), NodeList("b", [HOSTILE]), Verbatim(HOSTILE), Note(HOSTILE)]
    document = Document(Section(parts), [Section([Table(("c", "d"), [(HOSTILE, HOSTILE)])], HOSTILE)])
    assert as_text(document).count("<b>\\x1b[2J") == page_of(document).count("&lt;b&gt;\\x1b[2J") == 8


def test_a_finding_knows_its_origin_whatever_its_id(tmp_path):
    for source, origin in (("my notes", "rule"), ("npufit probe on a runner", "learned")):
        (tmp_path / "p.toml").write_text(PROFILE.format(source))
        subject = model("(float[4] x) => (y) { y = Relu(x) }")
        result = npufit.check(subject, profile=tmp_path / "p.toml", accept="toolchain-of-mine")
        assert pickle.loads(pickle.dumps(result)).nodes[0].findings[0].origin == origin
        assert "origin" not in json.loads(result.to_json())["nodes"][0]["findings"][0]
