"""setuptools' build backend, which builds against the torch that the environment already has.

An isolated build would otherwise compile against PyPI's torch, which may be another release, or
for another CUDA version.
"""

import site
import sys
import sysconfig
from importlib import metadata
from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def _installed_torch() -> metadata.Distribution | None:
    # Isolation takes these folders off sys.path, but the interpreter is still the target's.
    folders = [sysconfig.get_path("platlib"), *site.getsitepackages()]
    if site.ENABLE_USER_SITE:
        folders.insert(0, site.getusersitepackages())
    return next(iter(metadata.distributions(name="torch", path=folders)), None)


# Each hook runs in a process of its own. Last on the path, so the isolated setuptools still wins.
if (_TORCH := _installed_torch()) is not None:
    sys.path.append(str(_TORCH.locate_file("")))


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return ["torch>=2.11"] if _TORCH is None else []


get_requires_for_build_editable = get_requires_for_build_wheel
get_requires_for_build_sdist = get_requires_for_build_wheel
