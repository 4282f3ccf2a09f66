"""Turns a PyMC, NumPyro or Bambi model into the `Model` behind a Target. A PPL loads only when it is used."""
