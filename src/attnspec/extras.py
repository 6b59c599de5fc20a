"""Optional dependencies."""

from importlib.util import find_spec

_EXTRAS = {"diffusers": "diffusers", "matplotlib": "plot", "scipy": "scipy", "transformers": "hf"}


def require(package: str) -> None:
    """Raise ImportError, with the install command, if an optional package is missing."""
    if find_spec(package) is None:
        raise ImportError(
            f'this needs {package}: run `pip install {package}`, or `pip install ".[{_EXTRAS[package]}]"` '
            "in attnspec's folder"
        )
