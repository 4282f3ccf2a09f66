"""What results say, and that they can be stored."""

import json
import math
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import bfbridge as bfb
from bfbridge import formatting, storage
from tests.checks import assert_close, estimate, factor

SPEC = bfb.load("models/helping.toml")


def test_digits_follow_the_error():
    assert formatting.with_error(-3.04452, 0.0021) == "-3.045 ± 0.002"
    assert formatting.with_error(-3.04452, 0.14) == "-3.04 ± 0.14"
    assert formatting.from_log(math.log(7.2512e14), 0.003) == "(7.25 ± 0.02)e+14"
    assert formatting.from_log(math.log(20), 0.7) == "20 (within a factor of 2.0)"


@settings(derandomize=True)
@given(st.floats(-3000, 3000))
def test_any_bayes_factor_prints_its_own_value(log_value):
    mantissa, _, exponent = formatting.from_log(log_value).partition("e")
    assert math.log(float(mantissa)) + int(exponent or 0) * math.log(10) == pytest.approx(log_value, abs=1e-3)


def test_a_huge_bayes_factor():
    result = bfb.BayesFactor(400 * math.log(10), 0.01, "auto")
    assert "(1.000 ± 0.010)e+400" in repr(result)
    assert "e-400" in repr(result)
    assert (result.bf10, result.bf01, result.probability) == (math.inf, 0, 1)
    assert result.verdict == "extreme evidence for 'alternative' over 'null'"


def test_the_error_is_carried_into_the_probability():
    result = bfb.BayesFactor(1.0, 0.02, "auto", prior_probability=0.2)
    chances = special.expit(np.random.default_rng(0).normal(1.0, 0.02, 100_000) + special.logit(0.2))
    assert (result.probability, result.probability_error) == pytest.approx((chances.mean(), chances.std()), rel=0.01)


def test_an_unreliable_result_gives_no_verdict():
    result = bfb.BayesFactor(5.0, 2.0, "auto", problems=("Try harder.",))
    assert result.verdict is None
    for text in (repr(result), result._repr_html_(), result.paragraph()):
        assert "Try harder." in text
        assert "extreme" not in text


def test_names_stay_text():
    result = bfb.BayesFactor(1.0, 0.01, "auto", names=("<script>x</script>", "\x1b[2J"))
    assert "<script>" not in result._repr_html_()
    assert "\x1b" not in repr(result)


def test_the_paragraph_has_what_a_referee_needs():
    text = factor(SPEC["alternative"], SPEC["null"], backend="numpyro", random_seed=77).paragraph()
    for part in (
        "'null'",
        "Delta(0.5)",
        "Binomial(n, p)",
        "BF10 = 3.220",
        "±",
        "importance sampling",
        "numpyro 0.",
        "seed 77",
    ):
        assert part in text


def test_fit_and_penalty():
    comparison, posterior = bfb.compare(SPEC, progressbar=False), stats.beta(16, 6)
    at_point = bfb.explain(comparison, at={"p": 0.75}).table.loc["alternative"]
    assert at_point["log_posterior"] == pytest.approx(posterior.logpdf(0.75))
    assert at_point["deviance"] + 2 * at_point["penalty"] == pytest.approx(2 * math.log(21))
    averaged = bfb.explain(comparison).table
    assert (
        abs(averaged.loc["alternative", "penalty"] + posterior.entropy())
        < 4 * averaged.loc["alternative", "penalty_error"]
        < 0.06
    )
    assert averaged.loc["null", "penalty"] == pytest.approx(0, abs=1e-9)
    with pytest.raises(bfb.ModelError, match="no value for 'p'"):
        bfb.explain(comparison, at={"q": 0.5})


def test_a_saved_evidence_still_checks_the_data(tmp_path):
    found = estimate(SPEC["alternative"], backend="numpyro")
    found.save(tmp_path / "one.json")
    loaded = bfb.load_result(tmp_path / "one.json")
    assert storage.encode(loaded) == storage.encode(found) == storage.encode(pickle.loads(pickle.dumps(found)))
    assert_close(factor(loaded, SPEC["null"]), math.log(3.2206))
    with pytest.raises(bfb.ModelError, match="not the same data"):
        factor(loaded, SPEC.with_values(k=14)["null"])
    with pytest.raises(bfb.ModelError, match="without its model"):
        _ = loaded.posterior


def test_infinities_and_odd_names_survive(tmp_path):
    one = estimate(SPEC["null"])
    result = bfb.compare({"$type": one, "$float": replace(one, log_evidence=-math.inf)})
    result.save(tmp_path / "odd.json")
    json.loads((tmp_path / "odd.json").read_text(), parse_constant=pytest.fail)
    assert repr(bfb.load_result(tmp_path / "odd.json")) == repr(result)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "result.json"
    path.write_text("old")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match=r"result\.json"):
        estimate(SPEC["null"]).save(path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("result.json", "old")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not a whole saved result"),
        ("[]", "not a whole"),
        ('{"format": "bfbridge-result", "version": 99}', "Upgrade"),
    ],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(bfb.ModelError, match=message):
        bfb.load_result(tmp_path / "bad.json")


def test_files_of_format_version_1_open_whole():
    folder = Path(__file__).parent / "saved"
    for name in ("comparison", "bayes_factor"):
        path = folder / f"{name}_v1.json"
        assert storage.encode(bfb.load_result(path)) == json.loads(path.read_text())["result"]
    assert bfb.load_result(folder / "bayes_factor_v1.json").bf10 == pytest.approx(3.2206, abs=1e-3)
    assert bfb.load_result(folder / "comparison_v1.json").table["probability"].iloc[0] == pytest.approx(
        0.7631, abs=1e-4
    )
    assert bfb.compare(bfb.load(folder / "spec_v1.toml")).table["probability"].iloc[0] == pytest.approx(
        0.7631, abs=1e-4
    )
