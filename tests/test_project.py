"""The package as a whole: its layout, its examples and the code in its docs."""

import configparser
import doctest
import importlib
import inspect
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
FOLDERS = ["core", "layers", "optim", "models"]
PLACES = {"api": "lamella."} | {folder: f"lamella.{folder}." for folder in FOLDERS}
MODULES = {
    name
    for folder, prefix in PLACES.items()
    for name in [prefix[:-1], *(module.name for module in pkgutil.walk_packages([str(ROOT / folder)], prefix))]
}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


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


def test_public_functions_have_docstrings():
    namespaces = [
        importlib.import_module(name) for name in MODULES if name.split(".")[1:2] not in (["core"], ["optim"])
    ]
    public = {getattr(module, name) for module in namespaces for name in vars(module).get("__all__", ())}
    assert not {x.__name__ for x in public if inspect.isfunction(x) and not x.__doc__}


def test_docstring_examples():
    results = [doctest.testmod(importlib.import_module(name)) for name in sorted(MODULES)]
    sources = [file.read_text("utf-8") for folder in PLACES for file in (ROOT / folder).rglob("*.py")]
    assert sum(result.attempted for result in results) == len(re.findall(r"^ *>>> ", "\n".join(sources), re.MULTILINE))
    assert not any(result.failed for result in results)


@each_page
def test_code_in_the_docs_runs(page, tmp_path, monkeypatch, capsys):
    """A page's `python` blocks are one script. An `output` block is what the one before it prints, with `...` for
    anything. A `text` block is a formula, and `sh` is left to the next test."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    for block in MarkdownIt().parse(page.read_text("utf-8")):
        if block.info == "python":
            capsys.readouterr()
            exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), names)
        elif block.info == "output":
            printed = re.sub(r" +\n", "\n", capsys.readouterr().out)
            assert doctest.OutputChecker().check_output(block.content, printed, doctest.ELLIPSIS), printed
        elif block.type in ("fence", "code_block"):
            assert block.info in ("sh", "text"), f"The block at line {block.map[0] + 1} would not be run."


@each_page
def test_commands_in_the_docs_name_what_exists(page):
    text, setup = page.read_text("utf-8"), configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([\w-]+)(?:`| +[#A-Z]|$)", text, re.MULTILINE)) <= set(targets)
    extras = {extra for listed in re.findall(r'"\.\[([\w,]+)\]"', text) for extra in listed.split(",")}
    assert extras <= set(setup["options.extras_require"])
    assert not re.search(r"pip install .?lamella", text), "That name on PyPI is not this project."
    paths = re.findall(rf"(?<![\w/])(?:{'|'.join(PLACES)}|tests|examples|benchmarks)/[\w/]+\.py", text)
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", text)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_site_builds_with_every_public_name_and_needs_no_other_host(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], check=True, cwd=ROOT)
    pages = {page.relative_to(tmp_path).as_posix(): page.read_text("utf-8") for page in tmp_path.rglob("*.html")}
    for name, html in pages.items():
        assert not re.findall(r"""<(?!a )\w+ [^>]*(?:src|href)=["'](?:https?:)?//[^>]*""", html), name
    for namespace in "layers", "models", *(path.stem for path in ROOT.glob("api/[a-z]*") if path.suffix != ".typed"):
        names = re.findall(r'(?:<h2 id="|<code>)(\w+)', pages[f"reference/{namespace}.html"])
        assert set(importlib.import_module(f"lamella.{namespace}").__all__) <= set(names)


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
