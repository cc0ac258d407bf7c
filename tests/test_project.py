"""The package as a whole: its layout, its examples and the code in its docs."""

import configparser
import doctest
import importlib
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = ["core", "layers", "optim", "models"]
MODULES = [
    module.name for folder in FOLDERS for module in pkgutil.walk_packages([str(ROOT / folder)], f"lamella.{folder}.")
]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


def test_every_package_is_listed():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {file.parent.relative_to(ROOT) for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")}
    found |= {file.parent.relative_to(ROOT / "api") for file in (ROOT / "api").rglob("*.py")}
    assert set(setup["options"]["packages"].split()) == {".".join(("lamella", *x.parts)) for x in found}


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [("core", {"core"}), ("layers", {"core", "layers"}), ("optim", {"core", "optim"}), ("models", set(FOLDERS))],
)
def test_imports_point_down(folder, allowed):
    source = "\n".join(file.read_text("utf-8") for file in (ROOT / folder).rglob("*.py"))
    assert set(re.findall(r"^ *(?:from|import) lamella(?:\.| import )(\w+)", source, re.MULTILINE)) <= allowed


def test_importing_loads_nothing_heavy():
    heavy = "{'llvmlite', 'h5py', 'scipy', 'rich', 'cupy', 'keras'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", f"import sys, lamella; assert not {heavy}, {heavy}"], check=True)


def test_docstring_examples():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.attempted for result in results) > 10
    assert not any(result.failed for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), {"__name__": "page"})


def test_the_demo_meets_its_gate_on_the_compiled_path(compiled, capsys):
    demo = importlib.import_module("examples.maxout_digits")
    demo.main()
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 94.5
    assert any(executable.job.updated for executable in compiled())


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install_with_no_compiler(source, tmp_path):
    def run(*command, **options):
        subprocess.run(list(map(str, command)), check=True, cwd=tmp_path, **options)

    programs = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    run(sys.executable, "-m", "venv", "venv")
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(programs / "python", "-m", "pip", "wheel", "--quiet", "--no-deps", "./clone")
    package = next(tmp_path.glob("*.whl")).as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(programs / "python", "-m", "pip", "install", "--quiet", "--only-binary=:all:", package, "mlxtend")
    shutil.copy(ROOT / "examples" / "maxout_digits.py", tmp_path)
    run(programs / "python", "maxout_digits.py", env=os.environ | {"PATH": str(programs)})
    assert list(tmp_path.glob("venv/**/lamella/py.typed"))
