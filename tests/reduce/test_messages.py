import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.reduction import messages
from npufit.reduction.bundle import setup_of
from npufit.reduction.messages import ModelWords
from npufit.rules.target import Target
from tests.reduce.helpers import Device
from tests.support import graph

WORDS = ModelWords(graph('(float[4] x) => (y) { ["/head/a"] t = Relu(x) [second] y = Tanh(t) }'))


def is_same(first, later):
    return WORDS.is_like(later, WORDS.redacted(first), {})


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        ("12:01:07 /tmp/a1/model.onnx: 31 layers failed", "12:09:55 /tmp/zz/model.onnx: 1 layer failed", True),
        ("cannot map /head/a, second", "cannot map second", True),
        ("cannot map /head/a", "cannot map second", False),
        ("unsupported: Relu", "unsupported: Tanh", False),
        ("failed with error code 3110", "failed with error code 1002", False),
        ("E103(Import): bad", "E010(Import): bad", False),
        ("out of memory", "bad shape", False),
    ],
)
def test_the_same_fault(first, later, expected):
    assert is_same(first, later) is expected


PIECES = [*" =:'\"/.-@<>,", " ", "key", "host", "on", "a1b2c", "zeus", "7", "second", "op", "--", "token", "local"]


@given(st.text(st.characters(codec="ascii"), max_size=60) | st.lists(st.sampled_from(PIECES)).map("".join))
def test_a_line_is_like_itself_after_scrubbing(line):
    assert is_same(line, line)


def test_paths_and_hosts_are_hidden_but_node_names_are_not():
    line = "root@10.0.0.7: /head/a failed in /home/me/net.onnx"
    assert WORDS.redacted(line) == "<local>: /head/a failed in <local>"
    assert WORDS.redacted("cannot read /home/Jo Doe/secret net/x") == "cannot read <local> <local> <local>"


@pytest.mark.parametrize(
    ("line", "secrets"),
    [
        ("error: cannot reach build7.corp.example.com for second", "build7 corp example"),
        ("ssh: connect to host labboard port 22: Connection refused", "labboard"),
        ("error: Could not resolve hostname zeus: unknown", "zeus"),
        ("error on ci-runner-04 and buildbox7: Relu failed", "runner buildbox"),
        ("error: compile failed on npu-farm", "farm"),
        ("error: zeus:8443 is down, as is [fe80::1c2a:ff:fe00:7]:22 and 3c:22:fb:01:9a:7e", "zeus fe80 3c:22"),
        ("error: GET https://jo:hunter2@files.acme.io/a?sig=Zx81 gave 403", "hunter acme Zx81"),
        ("error: failed (key=hunter, API_TOKEN='two words', project=falcon, pin=4711)", "hunter two words falcon 4711"),
        ('error: {"api_key": "opensesame", "user": "jdoe"}', "opensesame jdoe"),
        ("error: Authorization: Bearer abcdef refused; password: hunter", "abcdef hunter"),
        ("error: tool --license-key 1234-5678 --password hunter failed", "1234 hunter"),
        ("error: bad ghp_16C7e42F292c6912E7710c838347Ae178B4a, AKIAIOSFODNN7EXAMPLE", "ghp AKIA"),
        ("error: user jdoe may not read ACME\\jdoe or C:\\Users\\Jo Doe\\net.onnx", "jdoe Doe ACME"),
        ("error: upload with Hunter22 as team=Falcon failed", "Hunter Falcon"),
        ("error: build on sauron: no seat at LICSRV02, project = falcon sig=123456789", "sauron LIC falcon 1234"),
        ("error: falcon_v3.onnx is refused by jo@acme", "falcon acme"),
        ("error: licence server 27000@flexhost, secret_key=c2VjcmV0==", "flexhost c2Vj"),
    ],
)
def test_hosts_logins_and_credentials_are_hidden(line, secrets):
    assert [word for word in secrets.split() if word in WORDS.redacted(line)] == []


@pytest.mark.parametrize(
    "line",
    [
        "error: cannot compile Conv2D with int8 weights of 1x3x224x224 on tda4vm",
        "graph_prepare.cc:203:ERROR:could not create op: q::flat_from_vtcm, QNN_GRAPH_ERROR_INVALID_HANDLE",
        "E103(CliRuntimeError): axis=-1, shape=[1,3,8], dtype=float16, op=Tanh, reason=overflow, node=/head/a",
        "12:01:07 assertion n == 0 failed after 31ms with code 0x80004005 in v2.1.0",
        "onnx.checker.ValidationError: out of host memory for com.microsoft.QLinearAdd",
        "VX_ZONE_ERROR:[vxVerifyGraph:2109] KeyError: 'pads' on axis 3, size=4194304, not supported on NPU",
        "TIDL_E_DATAFLOW_INFO_NULL: Output Transpose is not supported on this device",
    ],
)
def test_what_tells_the_fault_stays(line):
    assert WORDS.redacted(line) == line


def test_this_machine_and_its_user_are_hidden_anywhere(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "Zeus.example.com")
    monkeypatch.setattr("getpass.getuser", lambda: "jdoe")
    monkeypatch.setattr(messages, "_own_names", messages._own_names.__wrapped__)
    assert WORDS.redacted("zeus says that jdoe failed") == "<local> says that <local> failed"


def test_only_numbers_and_modes_among_the_options_are_reported():
    public = {"tensor_bits": "16", "advanced_options:quantization_scale_type": "4", "optimization": "none"}
    private = {"password": "1234", "host": "zeus", "project": "falcon", "board": "3", "mode": "/home/jo"}
    assert setup_of(Device(None), Target(), public | private).options == public
