"""setuptools' build backend, which asks for the torch that the target environment already has.

An isolated build would otherwise compile against the newest torch, and the result would not load.
"""

import site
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


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    # Isolation takes these folders off sys.path, but the interpreter is still the target's.
    folders = [sysconfig.get_path("platlib"), *site.getsitepackages()]
    if site.ENABLE_USER_SITE:
        folders.insert(0, site.getusersitepackages())
    installed = next(iter(metadata.distributions(name="torch", path=folders)), None)
    if installed is None:
        return ["torch>=2.11"]
    # Without its local part (+cpu, +cu130), which the default index does not serve.
    return [f"torch=={installed.version.split('+')[0]}"]


get_requires_for_build_editable = get_requires_for_build_wheel
get_requires_for_build_sdist = get_requires_for_build_wheel
