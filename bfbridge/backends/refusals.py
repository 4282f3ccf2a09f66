"""Messages that both backends give."""

from bfbridge.errors import ModelError


def point_masses(name: str, family: str) -> ModelError:
    return ModelError(
        f"'{name}' is a latent {family} variable, whose point masses a density cannot represent. Give an ordinary "
        "variable the prior, and clip it or multiply it by a Bernoulli indicator."
    )


def tied_counts(name: str, family: str) -> ModelError:
    return ModelError(
        f"'{name}' is a latent {family} variable, whose counts are tied by their total. Write it as successive "
        "Binomials, or as a Categorical."
    )


def repeated_data(name: str, data_shape: tuple[int, ...], shape: tuple[int, ...]) -> ModelError:
    return ModelError(
        f"The data of '{name}' have shape {data_shape} but its distribution has shape {shape}, so each value would "
        "be counted several times. Make the shapes agree."
    )


def custom_likelihood_note(name: str) -> str:
    return f"'{name}' has a custom density, which is taken on trust: it must be normalised over the data."
