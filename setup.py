"""Nothing is compiled here: the package carries its sources, and builds on first use."""

from setuptools import setup

setup(
    packages=[
        "torchmask",
        "torchmask._build",
        "torchmask._integrations",
        "torchmask._integrations.geometric",
        "torchmask._integrations.peft",
        "torchmask._integrations.transformers",
        "torchmask._ops",
        "torchmask._runtime",
        "torchmask.csrc",
        "torchmask.torch_scatter",
    ],
    package_dir={"torchmask.csrc": "csrc"},
    package_data={
        "torchmask": ["py.typed"],
        "torchmask.csrc": ["**/*.h", "**/*.cpp", "**/*.cuh", "**/*.cu"],
    },
    include_package_data=False,
)
