"""The progress bar appears in a terminal or a notebook, and never in a log or a pipe."""

import io
import sys
from types import SimpleNamespace

import pytest

from posterax.runtime import progress


def run_with_stderr(monkeypatch, stream, enabled=True):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", -1)
    monkeypatch.setattr(sys, "stderr", stream)
    with progress.progress_bar(10, "draws", enabled) as report_progress:
        report_progress(1)


@pytest.mark.parametrize(
    ("is_terminal", "shell", "enabled", "is_shown"),
    [
        pytest.param(True, None, True, True, id="terminal"),
        pytest.param(True, None, False, False, id="disabled"),
        pytest.param(False, None, True, False, id="pipe"),
        pytest.param(False, SimpleNamespace(), True, False, id="redirected IPython"),
        pytest.param(False, SimpleNamespace(kernel=object()), True, True, id="notebook"),
    ],
)
def test_bar_appears_only_in_interactive_sessions(
    monkeypatch, is_terminal, shell, enabled, is_shown
):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    run_with_stderr(monkeypatch, stream, enabled)
    assert ("draws/s" in stream.getvalue()) if is_shown else not stream.getvalue()


def test_run_continues_without_stderr(monkeypatch):
    run_with_stderr(monkeypatch, None)
