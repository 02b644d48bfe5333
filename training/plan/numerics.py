"""The identity of the code that decides bits.

Such code lives in whole packages, which the import rules in pyproject.toml keep from calling any other. The lock holds
a digest of each, and the numerics version that this source computes. A package that differs from the lock is a user's
own edit, and is known by its digest instead.
"""

import json
import re
from typing import Any

from training.fingerprint import fingerprint, source_digest

LOCK_FILE = "training/numerics.json"
# Entries in store format 1 name their code by these digests of its files.
VERSION_1_FILE = "training/store/migrations/code_of_format_1.json"
PACKAGES = {
    "tokens": ("training/data/tokenizing", "training/data/reading", "training/data/curation"),
    "check": ("training/trainer/preflight",),
    "weights": ("training/data/batches", "training/model", "training/engine"),
    "evaluation": ("training/evaluation/scores", "training/evaluation/unsharded"),
    "export": ("training/evaluation/export", "training/evaluation/unsharded"),
}
Code = dict[str, str]


def file_digests(source: dict[str, bytes]) -> dict[str, str]:
    """Of the packages' files, without their comments and formatting."""
    folders = tuple(f"{package}/" for packages in PACKAGES.values() for package in packages)
    return {name: source_digest(text, name) for name, text in source.items() if name.startswith(folders)}


def package_digests(files: dict[str, str]) -> dict[str, str]:
    return {
        package: fingerprint({name: digest for name, digest in files.items() if name.startswith(f"{package}/")})
        for packages in PACKAGES.values()
        for package in packages
    }


def identify(source: dict[str, bytes], files: dict[str, str]) -> dict[str, Code]:
    """For each kind of result, what stands for the code that makes it."""
    lock, version_1 = json.loads(source[LOCK_FILE]), json.loads(source[VERSION_1_FILE])
    edited = {name: digest for name, digest in package_digests(files).items() if digest != lock["packages"].get(name)}
    codes = {}
    for result, packages in PACKAGES.items():
        version = lock["versions"][result]
        codes[result] = version_1[result] | {package: edited[package] for package in packages if package in edited}
        if version != 1:
            codes[result][f"{packages[0]} has a new numerics version"] = str(version)
    return codes


def code_name(*codes: Code) -> str:
    return fingerprint(list(codes))[:10]


def token_code(code: Code) -> Code:
    """Of a lineage's code, the part that made its tokens."""
    return {
        name: digest for name, digest in code.items() if re.match(r"training/(.*/)?(tokenizing|reading|curation)", name)
    }


def lock_for(source: dict[str, bytes]) -> dict[str, Any]:
    return json.loads(source[LOCK_FILE]) | {"packages": package_digests(file_digests(source))}
