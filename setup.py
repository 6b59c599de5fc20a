"""What pyproject.toml cannot say: where the packages lie, and the optional C++ kernel."""

from glob import glob

from setuptools import Extension, find_packages, setup

TOP_LEVEL = ["dsl", "compiler", "backends", "examples"]

kernel = Extension(
    "attnspec.backends.cpu._kernel",
    sources=sorted(glob("backends/cpu/native/*.cpp")),
    depends=sorted(glob("backends/cpu/native/*.h")),
    extra_compile_args=[
        "-std=c++17",
        "-O3",
        "-g0",
        "-ffp-contract=fast",
        "-fno-math-errno",
        "-fno-wrapv",
        "-fvisibility=hidden",
        "-Wno-uninitialized",
        "-Wno-maybe-uninitialized",
    ],
    language="c++",
    py_limited_api=True,
    optional=True,  # without a compiler, the other backends still install
)

setup(
    package_dir={"attnspec": "src/attnspec"} | {f"attnspec.{name}": name for name in TOP_LEVEL},
    packages=sorted(
        {*find_packages("src"), "attnspec.examples"}
        | {f"attnspec.{name}" for name in find_packages(include=[f"{top}*" for top in TOP_LEVEL])}
    ),
    include_package_data=False,
    package_data={"": ["*.attn", "*.lark", "*.html", "*.css", "py.typed"]},
    ext_modules=[kernel],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
