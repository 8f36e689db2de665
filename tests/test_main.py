"""Tests of the command-line demo, `python -m posterax`."""

import re

import pytest

from posterax.__main__ import main


@pytest.mark.thorough
def test_main_prints_summaries_and_saves_plot(tmp_path, capsys):
    assert main(["--draws", "3e5", "--seed", "1", "--plot", str(tmp_path / "bands.png")]) == 0
    output = capsys.readouterr().out
    assert len(re.findall(r"log evidence -?\d+\.\d+ \+- 0\.\d+", output)) == 2
    assert len(re.findall(r"300,000 draws in .* million draws a second", output)) == 2
    assert (tmp_path / "bands.png").read_bytes().startswith(b"\x89PNG")


def test_main_reports_collapse_without_traceback(capsys):
    assert main(["--draws", "20"]) == 1
    assert "weights collapsed" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--draws=0", "--draws=nan", "--seed=-1", "--plot=bands.docx"])
def test_main_rejects_invalid_options(option, capsys):
    with pytest.raises(SystemExit):
        main([option])
    assert f"error: {option.split('=')[0]} must" in capsys.readouterr().err
