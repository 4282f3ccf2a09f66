"""The exceptions that bfbridge raises on purpose."""


class ModelError(ValueError):
    """The input has no Bayes factor. The message names the variable, the cause and the remedy."""


class NotApplicable(ModelError):
    """The model is fine, but the method asked for cannot handle it."""
