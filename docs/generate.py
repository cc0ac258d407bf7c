"""MkDocs hooks for the pages that nobody writes: the home page, the examples and the reference."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from inspect import Parameter
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import lamella
from lamella.core.naming import snake_case

ROOT = Path(__file__).parent.parent
WIDE = "---\nhide: [toc]\n---\n"
EXAMPLES = sorted(ROOT.glob("examples/[a-z]*"))


def members(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """What `__all__` lists, and then what the namespaces among those do, under dotted names."""
    listed = [
        (name, getattr(module, name)) for name in sorted(module.__all__, key=lambda x: (x[0].islower(), x.lower()))
    ]
    yield from ((name, value) for name, value in listed if not inspect.ismodule(value))
    for name, inner in listed:
        if inspect.ismodule(inner) and module is not lamella:
            yield from ((f"{name}.{key}", value) for key, value in members(inner))


NAMESPACES = {"lamella": lamella} | {
    name: value for name in sorted(lamella.__all__) if inspect.ismodule(value := getattr(lamella, name))
}
CLASSES = {
    value: f"[`{name}`]({page}.md#{name})"
    for page, module in NAMESPACES.items()
    for name, value in members(module)
    if inspect.isclass(value) and name.endswith(value.__name__)
}
"""A link to each public class."""


def parameters(value: Any) -> list[Parameter]:
    """A class's fields are its arguments, and `**kwargs` stands for those that it leaves to its public base."""
    if hasattr(value, "_signature"):  # a recurrent layer, which has its cell's too
        found = list(value._signature.parameters.values())
    elif hasattr(value.__init__, "from_fields"):
        base = getattr(public_base(value), "_parameters", {})
        own = [p for p in value._parameters.values() if p.kind != p.KEYWORD_ONLY or base.get(p.name) != p]
        found = own + [Parameter("kwargs", Parameter.VAR_KEYWORD)] * (len(own) < len(value._parameters))
    else:
        function = value.__init__ if inspect.isclass(value) else value
        found = [] if inspect.ismethoddescriptor(function) else list(inspect.signature(function).parameters.values())
    return sorted((p for p in found if p.name not in ("self", "unexpected")), key=lambda p: p.kind)


def public_base(value: Any) -> type:
    return next((x for x in getattr(value, "__mro__", ())[1:] if x in CLASSES), object)


def signature(name: str, value: Any) -> str:
    """Names and defaults."""
    if not callable(value):
        return ""
    words: list[str] = []
    for p in parameters(value):
        words += ["*"] * (p.kind == p.KEYWORD_ONLY and not any(word[0] == "*" for word in words))
        words.append(str(p.replace(annotation=p.empty)))
    inside = ", ".join(words)
    if len(name + inside) > 90:
        inside = "\n" + textwrap.indent(textwrap.fill(inside, 88), "    ") + "\n"
    return f"```python\n{name}({inside})\n```"


def prose(value: Any) -> str:
    """A docstring as Markdown. A class without one has its base's."""
    text = inspect.getdoc(value) or ""
    text = re.sub(r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.M)
    return re.sub(r"^(Args|Attributes):\n((?:    .*\n?)+)", table, text, flags=re.M)


def table(section: re.Match[str]) -> str:
    rows = re.findall(r"^    (\S.*?): (.*(?:\n     .*)*)", section[2], re.M)
    heading = f"| {'Argument' if section[1] == 'Args' else 'Attribute'} | Meaning |\n|---|---|\n"
    return heading + "".join(f"| `{name}` | {' '.join(meaning.split())} |\n" for name, meaning in rows)


def methods(cls: type) -> Iterator[tuple[str, Any]]:
    """What a class adds to its public base: new names, overrides with a text of their own, and options of `call`."""
    base, fields = public_base(cls), {p.name for p in parameters(cls)}
    for name in dir(cls):
        found = inspect.getattr_static(cls, name)
        owner = next((x for x in cls.__mro__ if name in vars(x)), object)
        own = owner not in base.__mro__ and owner.__module__.startswith("lamella")  # not scikit-learn's
        if isinstance(found, FunctionType | property | classmethod) and name[0] != "_" and own:
            value = getattr(cls, name)
            new = not hasattr(base, name) and name not in fields
            if new or value.__doc__ or (name == "call" and len(parameters(value)) > 2):
                yield name, value


def entry(page: str, names: list[str], value: Any) -> Iterator[str]:
    name = next((x for x in names if x == getattr(value, "__name__", x)), names[0])
    yield f"## {name} {{#{name}}}"
    yield signature(f"{page}.{name}", value)
    yield prose(value if value.__doc__ else getattr(NAMESPACES[page], snake_case(name), value))  # a loss is its formula
    added = dict(methods(value)) if inspect.isclass(value) else {}
    bare = [key for key, x in added.items() if not callable(x) and not x.__doc__]
    notes = {
        "Extends": CLASSES.get(public_base(value)),
        "Also named": ", ".join(f"`{x}`" for x in names if x != name),
        "Has": ", ".join(f"`{x}`" for x in bare),
    }
    yield " ".join(f"{label} {text}." for label, text in notes.items() if text)
    for key, method in added.items():
        if key not in bare:
            yield f"### {key} {{#{name}.{key}}}"
            yield signature(f"{name}.{key}", method)
            yield prose(method) if method.__doc__ else ""


def reference(page: str, module: ModuleType) -> str:
    names: dict[Any, list[str]] = {}
    for name, value in members(module):
        names.setdefault(value, []).append(name)
    entries = (part for value in names for part in entry(page, names[value], value))
    return "\n\n".join([f"# {module.__name__} {{.reference}}", prose(module), *entries])


def example(path: Path) -> str:
    """A script, or a folder of them."""
    if path.is_dir():
        return "\n\n".join([f"# {path.name}/", *("#" + example(script) for script in sorted(path.glob("*.py")))])
    return f"# {path.name}\n\n````python\n{path.read_text('utf-8')}````"


def on_config(config: MkDocsConfig) -> None:
    config.nav.append({"Examples": [f"examples/{path.stem}.md" for path in EXAMPLES]})
    config.nav.append({"Reference": [{page: f"reference/{page}.md"} for page in NAMESPACES]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = {"index.md": WIDE + (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](")}
    pages |= {f"examples/{path.stem}.md": WIDE * path.is_file() + example(path) for path in EXAMPLES}
    pages |= {f"reference/{page}.md": reference(page, module) for page, module in NAMESPACES.items()}
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links to an example lead to its page."""
    return re.sub(r"\]\((?:\.\./)?examples/(\w+)[\w/.]*\)", r"](examples/\1.md)", markdown)
