import re
from pathlib import Path

import pytest

from bfbridge.spec import library, load
from bfbridge.spec.distributions import FAMILIES
from bfbridge.spec.expressions import FUNCTIONS

GUIDE = (Path(__file__).parents[2] / "docs" / "specs.md").read_text(encoding="utf-8")


def test_the_python_examples_run():
    blocks = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_the_opening_spec_runs(tmp_path):
    (tmp_path / "spec.toml").write_text(re.findall(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[0])
    (tmp_path / "visits.csv").write_text("variant,converted\nA,no\nB,yes\n")
    # Twice the integral of (1 - a) b over a < b is 5/12.
    assert load(tmp_path / "spec.toml")["b_beats_a"].exact().log_evidence == pytest.approx(-0.8754687373539, abs=1e-9)


def test_the_guide_lists_everything():
    assert [name for name in [*FAMILIES, *FUNCTIONS, *library()] if f"`{name}" not in GUIDE] == []
