import pytest

pytest.importorskip("ai_edge_litert")


@pytest.fixture
def litert_in_process(monkeypatch):
    """Saves the start of a process for each run, where the file is known to be sound."""
    from npufit.graph.runtime import RunError
    from npufit.graph.tflite import child, interpreter

    def run(*arguments):
        try:
            return child.run(*arguments)
        except (RuntimeError, ValueError) as error:
            raise RunError(str(error)) from error

    monkeypatch.setattr(interpreter, "in_child", run)
