"""Plots, the HTML report and the guide."""

import base64
import re
import shutil
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from matplotlib.figure import Figure
from scipy import special, stats

import bfbridge as bfb
from bfbridge.cli import main
from tests.checks import assert_close

ROOT = Path(__file__).parents[2]
QUIET = {"progressbar": False, "random_seed": 1}
ODD = "_<b>$x^$ & {{ 1 }}"  # markup, broken mathtext, a template, and a label that legends hide
COIN = bfb.Spec(
    {"y": [1, 1, 0, 1, 1, 1], "site": [ODD, "b"] * 3, "a": 1.0},
    {"y": "Bernoulli(p)"},
    {"fair": {"p": "Delta(0.5)"}, ODD: {"p": "Beta(a, a)"}},
    title="<script>alert(1)</script>",
    sensitivity={"a": [0.5, 4]},
)


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: bfb.compare(COIN), None),
        (lambda: bfb.bayes_factor(COIN[ODD], COIN["fair"]), None),
        (lambda: bfb.sensitivity(COIN), None),
        (lambda: bfb.sequential(COIN), None),
        (lambda: bfb.simulate(COIN, [4, 8], datasets=40, **QUIET), None),
        (lambda: bfb.simulate(COIN, datasets=40, **QUIET), "calibration"),
        (lambda: bfb.compare_groups(COIN, "site", **QUIET), None),
        (lambda: bfb.inclusion(bfb.compare(COIN), {ODD: [ODD]}), None),
        (lambda: bfb.evidence(COIN[ODD], backend="numpyro", **QUIET), None),
        (lambda: bfb.evidence(COIN[ODD], backend="numpyro", **QUIET), "weights"),
    ],
)
def test_every_plot_draws_a_name_as_it_is(make, kind):
    ax = Figure().subplots()
    assert bfb.plot(make(), ax, kind=kind) is ax
    ax.figure.draw_without_rendering()
    assert ax.figure.findobj(lambda each: hasattr(each, "get_text") and ODD in each.get_text())


def test_a_curve_lies_where_its_axis_says():
    ax = bfb.plot(bfb.sensitivity(COIN), Figure().subplots())
    a, logs = ax.lines[0].get_data()
    assert logs == pytest.approx(special.betaln(5 + a, 1 + a) - special.betaln(a, a) + 6 * np.log(2))
    ticks = {text.get_text(): text.get_position()[1] for text in ax.get_yticklabels()}
    assert [ticks["1/3"], ticks["1"], ticks["3"]] == pytest.approx(np.log([1 / 3, 1, 3]))


@pytest.mark.parametrize("log_bf10", [0.0, 40.0, -5000.0, 1e7, np.inf])
def test_a_factor_of_any_size_can_be_drawn(log_bf10):
    ax = bfb.plot(bfb.BayesFactor(log_bf10, 0.1, "auto"), Figure().subplots())
    ax.figure.draw_without_rendering()
    assert 3 <= len(ax.get_xticks()) <= 12


def test_a_savage_dickey_ratio_gets_its_densities():
    draws = {"p": np.random.default_rng(0).beta(6, 2, (4, 1000))}
    ax = bfb.plot(bfb.savage_dickey(draws, "p", 0.5, model=COIN[ODD], **QUIET), Figure().subplots())
    assert ax.get_ylabel() == "density"


def test_what_has_no_plot_is_refused():
    for result, kind in [("text", None), (bfb.compare(COIN), "weights"), (bfb.evidence(COIN[ODD]), None)]:
        with pytest.raises(bfb.ModelError, match="plot"):
            bfb.plot(result, Figure().subplots(), kind=kind)


def test_a_report_is_self_contained_and_text_stays_text(tmp_path):
    report = bfb.write_report(COIN, tmp_path / "r.html", methods=["auto"], backend="numpyro", **QUIET)
    page = Parsed(tmp_path / "r.html")
    assert not page.tags & {"script", "b", "link"} and COIN.title in page.text and report.paragraph() in page.text
    assert "Beta(a, a)" in page.text and "a = 1" in page.text and "random seed 1" in page.text
    assert len(page.sources) == 3
    for source in page.sources:
        image = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert ODD in "".join(image.itertext())
    rows = (replace(report.cross_check.rows[0], verdict="DISAGREES"), *report.cross_check.rows[1:])
    doubted = replace(report, cross_check=replace(report.cross_check, rows=rows))
    assert report.reliable and not doubted.reliable and "Not reliable" in doubted.html()
    assert "anecdotal" in report.html() and "anecdotal" not in doubted.html()


def test_a_report_on_own_models_varies_those_that_have_the_name(tmp_path):
    def fixed(mu):
        numpyro.sample("y", dist.Normal(mu, 1), obs=np.array(2.0))

    def free(scale=1.0):
        fixed(numpyro.sample("mu", dist.Normal(0, scale)))

    models = {"zero": partial(fixed, 0.0), "one": partial(fixed, 1.0), "free": free}
    (curve,) = bfb.write_report(models, tmp_path / "r.html", vary={"scale": [0.5, 4]}, methods=["auto"], **QUIET).curves
    truth = stats.norm.logpdf(2, 0, np.hypot(1, curve.values)) - stats.norm.logpdf(2)
    assert np.all(np.abs(curve.log_bf10 - truth) <= 4 * curve.error)
    assert "'free' (1) over 'zero' (0)" in Parsed(tmp_path / "r.html").text
    with pytest.raises(bfb.ModelError, match="'width'"):
        bfb.write_report(models, tmp_path / "r.html", vary={"width": [0.5, 4]}, **QUIET)


def test_the_report_command(tmp_path, capsys):
    spec = shutil.copy(ROOT / "models" / "helping.toml", tmp_path)
    assert main(["report", spec, "-o", str(tmp_path / "r.html"), "--method", "auto", "--seed", "1", "--quiet"]) == 0
    assert "BF10 = 3.2206" in Parsed(tmp_path / "r.html").text
    assert main(["report", spec, "-o", spec]) == main(["report", spec, "-o", str(tmp_path / "no" / "r.html")]) == 2
    assert "folder that exists" in capsys.readouterr().err


def test_a_report_on_one_model_and_a_pinned_null(tmp_path):
    def model(scale):
        mu = numpyro.sample("mu", dist.Normal(0, scale))
        numpyro.sample("y", dist.Normal(mu + numpyro.sample("bias", dist.Normal()), 1), obs=3.0)

    def truth(scale):
        return stats.norm.logpdf(3, 0, np.sqrt(2 + scale**2)) - stats.norm.logpdf(3, 0, np.sqrt(2))

    methods, vary = ["smc", "supermodel"], {"scale": [0.5, 4]}
    report = bfb.write_report(
        partial(model, scale=2.0), tmp_path / "page.html", null={"mu": 0}, vary=vary, methods=methods, **QUIET
    )
    assert report.reliable and report.cross_check.reliable
    assert_close(report.comparison.bayes_factor("alternative", "mu = 0"), truth(2.0))
    ratios = [row for row in report.cross_check.rows if row.model == "alternative / mu = 0"]
    assert [row.method for row in ratios] == ["auto", "supermodel"]
    assert all(abs(row.log_evidence - truth(2.0)) < 4 * row.error for row in ratios)
    curve = report.curves[0].table
    assert curve["log_bf10"].to_numpy() == pytest.approx(truth(curve.index.to_numpy()), abs=0.03)
    assert "fixed at 0" in Parsed(tmp_path / "page.html").text


def test_the_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["new", "helping"])
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "publishing.md").read_text(encoding="utf-8"), re.DOTALL
    )
    exec("\n".join(blocks), {})
    assert (tmp_path / "report.html").exists()
