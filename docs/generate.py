"""MkDocs hooks for the pages that nobody writes: the home page, the examples and the reference."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import lamella
from lamella.core.naming import snake_case

ROOT = Path(__file__).parent.parent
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


def arguments(value: Any) -> list[str]:
    """Names and defaults. A class's fields are its arguments, and `**kwargs` stands for those of its public base."""
    if hasattr(value.__init__, "from_fields"):
        base = next((x._parameters for x in value.__mro__[1:] if x in CLASSES), {})
        own = [p for p in value._parameters.values() if p.kind != p.KEYWORD_ONLY or base.get(p.name) != p]
        rest = [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)] * (len(own) < len(value._parameters))
        parameters = sorted(own, key=lambda p: p.kind) + rest
    else:
        parameters = list(inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters.values())
    parameters = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "unexpected")]
    text = str(inspect.Signature(parameters, __validate_parameters__=False))  # fields may lack a default anywhere
    return text[1:-1].split(", ")


def signature(name: str, value: Any) -> str:
    if not callable(value):
        return ""
    inside = ", ".join(arguments(value))
    if len(name + inside) > 80:
        inside = "\n" + textwrap.indent(textwrap.fill(inside, 78), "    ") + "\n"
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


def methods(cls: type, base: type) -> Iterator[tuple[str, Any]]:
    """What the class adds to its public base: new names, overrides with their own text, and `call`'s options."""
    for name in dir(cls):
        found = inspect.getattr_static(cls, name)
        if name[0] == "_" or name in getattr(cls, "_parameters", ()) or found is inspect.getattr_static(base, name, 0):
            continue
        if isinstance(found, property | classmethod) or inspect.isfunction(found):
            value = getattr(cls, name)
            if value.__doc__ or not hasattr(base, name) or (name == "call" and len(arguments(value)) > 1):
                yield name, value


def entry(page: str, names: list[str], value: Any) -> Iterator[str]:
    name = next((x for x in names if x == value.__name__), names[0])
    yield f"## {name} {{#{name}}}"
    yield signature(f"{page}.{name}", value)
    yield prose(value if value.__doc__ else getattr(NAMESPACES[page], snake_case(name), value))  # a loss is its formula
    base = next((x for x in getattr(value, "__mro__", ())[1:] if x in CLASSES), object)
    aliases = ", ".join(f"`{x}`" for x in names if x != name)
    yield f"Extends {CLASSES.get(base)}. " * (base in CLASSES) + f"Also named {aliases}." * bool(aliases)
    for method, function in methods(value, base) if inspect.isclass(value) else ():
        yield f"### {method} {{#{name}.{method}}}"
        yield signature(f"{name}.{method}", function)
        yield prose(function) if function.__doc__ else ""


def reference(page: str, module: ModuleType) -> str:
    names: dict[Any, list[str]] = {}
    for name, value in members(module):
        names.setdefault(value, []).append(name)
    entries = (part for value in names for part in entry(page, names[value], value))
    return "\n\n".join([f"# {module.__name__} {{.reference}}", prose(module), *entries])


def example(path: Path) -> str:
    """A script, or a folder of them."""
    scripts = sorted(path.glob("*.py")) or [path]
    parts = (f"## {x.relative_to(ROOT).as_posix()}\n\n````python\n{x.read_text('utf-8')}````" for x in scripts)
    return "\n\n".join([f"# {path.name}", *parts])


def on_config(config: MkDocsConfig) -> None:
    config.nav.append({"Examples": [f"examples/{path.stem}.md" for path in EXAMPLES]})
    config.nav.append({"Reference": [{page: f"reference/{page}.md"} for page in NAMESPACES]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = {"index.md": (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](")}
    pages |= {f"examples/{path.stem}.md": example(path) for path in EXAMPLES}
    pages |= {f"reference/{page}.md": reference(page, module) for page, module in NAMESPACES.items()}
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links to an example lead to its page."""
    return re.sub(r"\]\((?:\.\./)?examples/(\w+)[\w/.]*\)", r"](examples/\1.md)", markdown)
