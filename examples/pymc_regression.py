"""Adds a Bayes factor to an existing PyMC regression: does the dose matter?"""

import numpy as np
import pymc as pm

import bfbridge as bfb

rng = np.random.default_rng(0)
dose = rng.uniform(-1, 1, 50)
response = rng.normal(0.6 * dose, 0.8)

with pm.Model() as model:
    intercept = pm.Normal("intercept", 0, 1)
    slope = pm.Normal("slope", 0, 0.5)
    noise = pm.HalfNormal("noise", 1)
    pm.Normal("response", intercept + slope * dose, noise, observed=response)

result = bfb.bayes_factor(model, null={"slope": 0}, random_seed=1)
print(result)
