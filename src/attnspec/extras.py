"""Optional dependencies."""

from importlib.util import find_spec

_EXTRAS = {"diffusers": "diffusers", "matplotlib": "plot", "scipy": "scipy", "transformers": "hf"}


def require(package: str) -> None:
    """Raise ImportError, with the install command, if an optional package is missing."""
    if find_spec(package) is None:
        extra = _EXTRAS.get(package)
        or_extra = f""", or `pip install ".[{extra}]"` in attnspec's folder""" if extra else ""
        raise ImportError(f"this needs {package}: run `pip install {package}`{or_extra}")
