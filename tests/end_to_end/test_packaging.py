"""What an installation from a wheel gets."""

import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import qtool

ROOT = Path(__file__).parents[2]


def files_in(folder):
    paths = (path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(ROOT).as_posix() for path in paths if not path.name.startswith(".")}


def test_the_wheel_holds_every_file_of_the_package_and_the_configs(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
    assert files_in("qtool") | {f"qtool/{name}" for name in files_in("configs")} <= names
    assert {"qtool/py.typed", "qtool/render/page/templates/report.html", "qtool/configs/targets/avx2.toml"} <= names


def test_every_public_name_loads_and_is_in_the_manual():
    manual = (ROOT / "docs/python.md").read_text()
    assert [name for name in qtool.__all__ if not getattr(qtool, name) or f"qtool.{name}" not in manual] == []


def test_the_lowest_versions_are_those_that_the_package_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [need for extra, needs in project["optional-dependencies"].items() if extra != "dev" for need in needs]
    pins = [line for line in (ROOT / "tests/lowest-versions.txt").read_text().splitlines() if not line.startswith("#")]

    def lowest(lines, operator):
        bounds = ((need.name, bound) for need in map(Requirement, lines) for bound in need.specifier)
        # A post-release is the same code, packaged again.
        return {name: Version(Version(b.version).base_version) for name, b in bounds if b.operator == operator}

    allowed = lowest([*project["dependencies"], *extras], ">=")
    assert len(allowed) == len(project["dependencies"]) + len(extras)
    assert lowest(pins, "==") == allowed
