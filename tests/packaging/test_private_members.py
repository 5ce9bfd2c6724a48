"""No package of Sendoff uses an underscore member that only another package defines."""

import ast
from collections import defaultdict
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src" / "sendoff"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_override(node):
    return "override" in map(ast.unparse, getattr(node, "decorator_list", ()))


def list_definitions(node):
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return [] if is_override(node) else [name]
        case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
            return [name]
    return []


def find_violations(sources):
    """Return each use of another package's member in `sources`, a mapping from paths to code."""
    trees = {Path(path): ast.parse(code) for path, code in sources.items()}
    packages_by_name = defaultdict(set)
    for path, tree in trees.items():
        for node in ast.walk(tree):
            for name in filter(is_private, list_definitions(node)):
                packages_by_name[name].add(path.parts[0])
    return [
        f"{path}:{line} {name}"
        for path, tree in trees.items()
        for line, name in find_foreign_names(tree, path.parts[0], packages_by_name)
    ]


def find_foreign_names(tree, package, packages_by_name):
    imported = {}
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(str(module)) if module.startswith("sendoff."):
                if (source := module.split(".")[1]) != package:
                    imported |= {alias.name: source for alias in node.names}
                    names = (alias.name for alias in node.names)
                    yield from ((node.lineno, name) for name in names if is_private(name))
            # A name that no package defines belongs to a library.
            case ast.Attribute(attr=name) if name in packages_by_name:
                if package not in packages_by_name[name] and not is_super_access(node):
                    yield node.lineno, name
            case ast.ClassDef(bases=bases):
                base_packages = {imported.get(ast.unparse(base)) for base in bases}
                for member in ast.walk(node):
                    name = (
                        member.name
                        if is_override(member)
                        else is_super_access(member) and member.attr
                    )
                    if base_packages & packages_by_name.get(name, set()):
                        yield member.lineno, name


def is_super_access(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) == "super()"


def test_no_package_uses_private_members_of_another():
    sources = {path.relative_to(SOURCE): path.read_text() for path in SOURCE.rglob("*.py")}
    assert find_violations(sources) == []


def test_attribute_access_override_and_import_are_detected():
    sources = {
        "app/client.py": "class Client:\n def _open(self): self._store = 1",
        "app/task.py": "client._store",
        "cli/main.py": "client._store\nos._exit(1)\nfrom sendoff.app.client import _close",
        "contrib/client.py": "from sendoff.app.client import Client\n"
        "class Subclass(Client):\n @override\n def _open(self): pass",
    }
    assert sorted(find_violations(sources)) == [
        "cli/main.py:1 _store",
        "cli/main.py:3 _close",
        "contrib/client.py:4 _open",
    ]
