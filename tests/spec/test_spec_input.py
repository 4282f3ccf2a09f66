import math
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bfbridge.errors import ModelError
from bfbridge.spec import Spec, library, load

BINOMIAL = {"k": "Binomial(n, p)"}
SPEC = """
[data]
file = "trials.csv"
converted = "converted == 'yes'"
scale = 2.0

[observe]
converted = "Bernoulli(p)"
wait_time = "Normal(0, scale)"

[hypotheses.shared]
p = "Beta(1, 1)"

[hypotheses.separate]
p = "Beta(1, 1, by=variant)"
"""
CLEAN = "variant,converted,wait_time\nA,yes,1.5\nB,no,-0.25\nA,yes,2\n"


def from_csv(folder, text, spec=SPEC):
    (folder / "trials.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    (folder / "spec.toml").write_text(spec)
    return load(folder / "spec.toml")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("-", "\u2212"),
        "Results by variant,,\n\n" + CLEAN.replace("variant,converted,wait_time", "Variant,CONVERTED,Wait Time"),
        CLEAN.replace("\nB", "\n,,\n\nB") + ",,\n",
        'p,variant,converted,wait_time,note,note\n?,A,yes,"1,5",,\n,B,no,"-0,25","a,\nb"\nx,A,yes,2\n',
    ],
)
def test_spreadsheet_files_give_the_clean_result(tmp_path, text):
    truth = math.log(1 / 3 * 1 / 2) + stats.norm.logpdf([1.5, -0.25, 2], 0, 2).sum()
    assert from_csv(tmp_path, text)["separate"].exact().log_evidence == pytest.approx(truth, abs=1e-12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-0.25", ""), r"spec.toml: .*trials.csv, line 3: column 'wait_time' is empty"),
        (CLEAN.replace("no", "NA"), r"line 3: column 'converted' is missing"),
        (CLEAN.replace("-0.25", "3 min"), r"line 3: .*'3 min', which is not a finite number"),
        (CLEAN.replace("A,yes,2", "A,Yes,2"), r"line 4: .*both 'yes' and 'Yes'"),
        (CLEAN.replace("yes", "y"), "never holds 'yes'"),
        (CLEAN.replace("1.5", "1,5"), "line 2 has 4 cells under 3 header"),
        (CLEAN.replace("B,", '"B,'), "stray quotation mark"),
        (CLEAN + "Total,yes,3.25\n", "line 5 looks like a summary"),
        ("A,no,7\n" + CLEAN, "line 1 looks like data"),
        ("variant;converted;wait_time\nA;yes;1.234\n", "may mean 1234 or 1.234"),
        ("variant,converted,Wait time,wait-time\nA,yes,1,2\n", "could be any of the columns"),
        (CLEAN.replace("variant", "varient"), "Did you mean 'varient'"),
        (CLEAN.split("\n", 1)[1], "no header line"),
        (CLEAN.split("\n")[0], "has no rows"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "is empty"),
    ],
)
def test_doubtful_files_are_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(ModelError, match=message):
        from_csv(tmp_path, text)


@pytest.mark.parametrize(("mark", "value"), [(".", 1.234), (",", 1234)])
def test_a_named_decimal_mark_settles_the_doubt(tmp_path, mark, value):
    spec = from_csv(
        tmp_path, "variant;converted;wait_time\nA;yes;1.234\n", SPEC.replace("[data]", f'[data]\ndecimal = "{mark}"')
    )
    assert spec["shared"].observed()["wait_time"].tolist() == [value]


def test_a_blank_line_in_a_single_column_is_not_dropped(tmp_path):
    (tmp_path / "y.csv").write_text("y\n1\n\n2\n")
    with pytest.raises(ModelError, match="line 3 is blank"):
        load(library()["t_test_one_sample"], data=tmp_path / "y.csv")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[data]", "format = 2\n[data]", "reads format 1, not 2"),
        ("[observe]", "[observed]", "Did you mean 'observe'"),
        ('"Beta(1, 1)"', "Beta(1, 1)", "not valid TOML.*line 12"),
        ("trials.csv", "gone.csv", "cannot read .*gone.csv"),
        ("[data]", "prior_probs = [0.5, 0.2]\n[data]", "must sum to 1"),
        ("[observe]", "[sensitivity]\nscales = [1, 2]\n[observe]", "Did you mean 'scale'"),
    ],
)
def test_bad_toml(tmp_path, old, new, message):
    with pytest.raises(ModelError, match=f"spec.toml: .*{message}"):
        from_csv(tmp_path, CLEAN, SPEC.replace(old, new))


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"p": "Betta(1, 1)"}, "Did you mean 'Beta'"),
        ({"p": "Beta(1)"}, "needs a value for beta"),
        ({"p": "Beta(1, 1, 1)"}, "too many arguments"),
        ({"p": "Beta(1, 1, uper=0.5)"}, "cannot use uper="),
        ({"p": "Beta(0, 1)"}, "alpha must be above 0, not 0"),
        ({"p": "Beta(1, sizee)"}, "'sizee' is neither a parameter nor in the data. Did you mean 'size'"),
        ({"p": "Beta(1, 1, lower=0.6, upper=0.5)"}, "lower must be below upper"),
        ({"p": "Beta(1, 1, lower=2)"}, "lower must be below upper"),
        ({"p": "Beta(k, 1)"}, "count the data twice"),
        ({"p": "Beta(n, 1)"}, "varies by row"),
        ({"p": "Beta(1, 1) / 2"}, "cannot be part of an expression"),
        ({"p": "Normal(0.5, 1)"}, "p must be between 0 and 1, but its prior reaches"),
        ({"p": "Delta(1.5)"}, "p must be between 0 and 1, not 1.5"),
        ({"p": "q", "q": "p"}, "cycle"),
        ({"P": "Beta(1, 1)"}, "p has no prior here"),
        ({"p": "Beta(1, 1)", "q": "Beta(1, 1)"}, "q has a prior but does not affect"),
        ({"p": "Beta(1, 1)", "size": "p"}, "both a parameter and a number"),
        ({"p": "Beta(1, 1, by=g)", "constraint": "p['b'] > p['A']"}, "Did you mean 'B'"),
        ({"p": "Beta(1, 1, by=g)", "constraint": "p['B'] == p['A']"}, "probability zero.*tie="),
        ({"p": "Beta(1, 1)", "constraint": "p"}, "must be a comparison"),
        ({"p": "Beta(1, 1)", "constraint": "p > 2"}, "can never hold"),
        ({"p": "Beta(1, 1, by=g, tie=['A', 'A'])"}, "tied twice"),
        ({"p": "invlogit(x)", "x": "Flat()"}, "improper prior that .* do not share"),
        ({"p": 0.5, "observe": {"k": "Normal(n * p, 1)"}}, "different units"),
        ({"p": 0.5, "observe": {"size": "Poisson(1)"}}, "must explain the same data"),
    ],
)
def test_bad_hypotheses(priors, message):
    data = {"k": [1, 2], "n": [5, 6], "g": ["A", "B"], "size": 3}
    with pytest.raises(ModelError, match=message) as error:
        Spec(data, BINOMIAL, {"null": {"p": 0.5}, "faulty": priors})["faulty"].exact()
    assert "'faulty'" in str(error.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"k": 21, "n": 20}, "k is 21, but it is above n"),
        ({"k": [1, -1], "n": 20}, "row 2: k is -1"),
        ({"k": [1, 1.5], "n": 20}, "row 2: k must be whole"),
        ({"k": [1, None], "n": 20}, "row 2: column 'k' is empty"),
        (pd.DataFrame({"k": [1, np.nan], "n": 20}), "row 2: column 'k' is missing"),
        ({"k": [1, 2], "n": [5, 5, 5]}, "differ in length"),
        ({"k": 1, "n": [5, 5]}, "one observation"),
        ({"k": [], "n": 5}, "no rows"),
        ({"n": 20}, "'k' is neither"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(ModelError, match=f"helping.toml: .*{message}"):
        load(library()["helping"], data=data)


def test_other_data_keeps_constants_and_derivations(tmp_path):
    spec = load(library()["helping"]).with_data(pd.DataFrame({"K": [1, 2], "unused": [None, "x"]}))
    assert spec.constants == {"n": 20, "concentration": 1.0}
    assert spec["alternative"].exact().log_evidence == pytest.approx(
        math.log(20 * 190 / math.comb(40, 3) / 41), abs=1e-12
    )
    paired = load(library()["t_test_paired"])
    for data in ({"first": [1, 2], "second": [2, 5], "difference": [9, 9]}, {"difference": [1, 3]}):
        assert paired.with_data(data)["null"].observed()["difference"].tolist() == [1, 3]


def test_copies_leave_the_original_alone(tmp_path):
    spec = pickle.loads(pickle.dumps(from_csv(tmp_path, CLEAN)))
    before = spec["separate"].exact()
    assert spec.with_values(scale=1.0)["separate"].exact() != before
    assert spec.with_values(converted=[0, 0, 1])["shared"].observed()["converted"].tolist() == [0, 0, 1]
    assert spec.take([1])["separate"].to_numpyro().coords == {"variant": ["A", "B"]}
    groups = spec.groups("variant")
    assert {level: group.rows for level, group in groups.items()} == {"A": 2, "B": 1}
    parts = sum(group["shared"].exact().log_evidence for group in groups.values())
    assert parts == pytest.approx(before.log_evidence, abs=1e-12)
    assert spec["separate"].exact() == before
    with pytest.raises(ModelError, match="Did you mean 'scale'"):
        spec.with_values(scal=1.0)


def test_simulation_obeys_the_constraint_and_holds_totals_fixed():
    data = {"k": [500, 500], "misses": [500, 500], "n": "k + misses", "g": ["A", "B"]}
    spec = Spec(data, BINOMIAL, {"h": {"p": "Beta(1, 1, by=g)", "constraint": "p['B'] > p['A']"}})
    rng = np.random.default_rng(0)
    copies = [spec.with_values(**spec["h"].simulate(rng)) for _ in range(300)]
    assert np.mean([c["h"].observed()["k"] for c in copies], axis=0) == pytest.approx([333, 667], abs=55)
    assert all(c.data.numbers("n").tolist() == [1000, 1000] for c in copies)
    with pytest.raises(ModelError, match="improper"):
        load(library()["t_test_paired"])["null"].simulate(rng)


@pytest.mark.parametrize(
    ("null", "alternative", "expected"),
    [
        ({"p": 0.5}, {"p": "Beta(2, 2, lower=0.5)"}, {"p": 0.5}),
        ({"p": 0.5}, {"p": "Beta(2, 2, lower=0.6)"}, None),
        ({"p": 0.5}, {"p": "Beta(2, 2)", "constraint": "p > 0.6"}, None),
        ({"p": "Beta(2, 2)"}, {"p": 0.5}, None),
        ({"p": "Beta(2, 2)"}, {"p": "Beta(3, 3)"}, None),
        ({"p": "Beta(2, 2)"}, {"p": "Beta(2, 2, by=g)"}, None),
        ({"p": "Beta(4, 4)"}, {"p": "Beta(2, 2, by=g)"}, {"p['A'] - p['B']": 0.0, "p['A'] - p['C']": 0.0}),
        ({"p": "Beta(1, 1, by=g, tie=['B', 'C'])"}, {"p": "Uniform(0, 1, by=g)"}, {"p['B'] - p['C']": 0.0}),
        ({"p": "a * b", "a": 1, "b": "Beta(1, 1)"}, {"p": "a * b", "a": "Beta(1, 1)", "b": "Beta(1, 1)"}, {"a": 1.0}),
        ({"p": "a * b", "a": 1, "b": "Beta(2, 1)"}, {"p": "a * b", "a": "Beta(1, 1)", "b": "Beta(1, 1)"}, None),
        ({"p": "a * b", "a": 1, "b": "Beta(1, 1)"}, {"p": "a * b", "a": "Beta(b, 1)", "b": "Beta(1, 1)"}, None),
    ],
)
def test_nesting_needs_the_conditional_prior(null, alternative, expected):
    spec = Spec({"k": [1, 2, 3], "n": 5, "g": ["A", "B", "C"]}, BINOMIAL, {"null": null, "alternative": alternative})
    assert spec["null"].nested_in(spec["alternative"]) == expected


def test_a_library_spec_on_other_headers_names_only_the_columns_that_it_needs(tmp_path):
    (tmp_path / "trial.csv").write_text("Pain trial;\nArm;Pain Score\nDrug;4,1\n")
    with pytest.raises(ModelError, match=r"names group, y\. Line 2 is 'Arm;Pain Score'.* group = \"your_column\""):
        load(library()["t_test_two_sample"], tmp_path / "trial.csv")


def test_a_missing_library_spec_says_how_to_get_it(tmp_path):
    with pytest.raises(ModelError, match="bfbridge new helping"):
        load(tmp_path / "helping.toml")
