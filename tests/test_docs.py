"""Tests of the README, docs and notebooks: their code, API coverage and links."""

import json
import re
from pathlib import Path

import jax
import matplotlib
import pytest
from matplotlib import pyplot

import posterax as pax

ROOT = Path(__file__).parents[1]


def extract_code_blocks(page):
    if page.suffix == ".md":
        return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    cells = json.loads(page.read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("notebooks/*.ipynb")),
]


def make_page_param(page):
    is_slow = page.name != "README.md"
    return pytest.param(page, id=page.name, marks=[pytest.mark.thorough] if is_slow else [])


@pytest.mark.parametrize(
    "page", [make_page_param(page) for page in PAGES if extract_code_blocks(page)]
)
def test_page_code_produces_reliable_posterior(page):
    matplotlib.use("agg")
    namespace = {}
    with jax.numpy_rank_promotion("allow"):
        exec("\n".join(extract_code_blocks(page)), namespace)
    pyplot.close("all")
    assert namespace["post"].reliable.all()


@pytest.mark.parametrize(
    "module_name",
    ["", "distances", "examples", "filtering", "measures", "noise", "plot", "priors", "sequence"],
)
def test_api_page_lists_every_public_name(module_name):
    module, page = getattr(pax, module_name, pax), (ROOT / "docs/api.md").read_text()
    defined_names = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
    ]
    documented_names = set(re.findall(r"`(?:pax\.)?(\w+)", page))
    assert set(getattr(module, "__all__", defined_names)) <= documented_names


def test_relative_link_targets_exist():
    for page in PAGES:
        for target in re.findall(r"\]\(([\w./]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
