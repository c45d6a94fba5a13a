"""What an installation from a wheel gets."""

import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_the_configs_and_the_reports_assets(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
    assert {f"qtool/{path.relative_to(ROOT).as_posix()}" for path in (ROOT / "configs").rglob("*.toml")} <= names
    assert {*(f"qtool/render/page/templates/page.{kind}" for kind in ("css", "js")), "qtool/py.typed"} <= names


def test_the_lowest_versions_are_those_that_the_package_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [*project["dependencies"], *project["optional-dependencies"]["text"]]
    pins = [line for line in (ROOT / "tests/lowest-versions.txt").read_text().splitlines() if not line.startswith("#")]

    def release(text):
        return text.removesuffix(".0").removesuffix(".0")

    assert {release(need.partition(",")[0].replace(">=", "==")) for need in needs} == set(map(release, pins))
