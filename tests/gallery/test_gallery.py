import numpy as np
import pymc as pm
import pytest

from tests.checks import assert_close, estimate
from tests.gallery.gallery import GALLERY

QUICK = {
    "ordinal_regression",
    "censored_survival",
    "correlated_slopes",
    "autoregression",
    "missing_predictor",
    "crossed_effects",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in GALLERY]
)
def test_both_backends_agree_with_each_other_and_the_truth(name):
    fill, function, truth = GALLERY[name]()
    with pm.Model() as model:
        fill()
    one, other = estimate(model, random_seed=1), estimate(function, random_seed=2)
    assert one.reliable and other.reliable
    assert abs(one.log_evidence - other.log_evidence) <= 4 * np.hypot(one.error, other.error)
    if truth:
        value = truth()
        for result in (one, other):
            assert_close(result, value, precision=2e-4)  # The quadrature is good to about this.
