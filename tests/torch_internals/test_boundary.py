"""PyTorch's private names appear in `_torch` and nowhere else in the library."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import silva_networks

SOURCE = Path(silva_networks.__file__).parent
NODE = torch.ones(1, requires_grad=True).sin().grad_fn


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


MODULE_MEMBERS = set(filter(is_private, dir(nn.Module())))
MEMBERS = MODULE_MEMBERS | set(filter(is_private, dir(torch.Tensor) + dir(NODE)))


def imports(nodes):
    """Each name that is imported from torch, and its full path."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                path = [*getattr(node, "module", "").split("."), *alias.name.split(".")]
                if next(filter(None, path)) == "torch":
                    yield alias.asname or alias.name.split(".")[0], path


def private_uses(source):
    nodes = list(ast.walk(ast.parse(source)))
    imported = list(imports(nodes))
    yield from (part for _, path in imported for part in path if is_private(part))
    from_torch = {name for name, _ in imported}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]
    # A file's own classes may use a name that a tensor happens to have too.
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)} - MODULE_MEMBERS
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in attributes:
        if ast.unparse(node).split(".")[0] in from_torch or node.attr in MEMBERS - own:
            yield node.attr
    for node in nodes:
        if isinstance(node, ast.ClassDef) and node.bases:
            yield from {getattr(member, "name", None) for member in node.body} & MODULE_MEMBERS
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
        if is_text and (node.value in MEMBERS - own or re.fullmatch(r"torch(\.\w+)*\._\w[\w.]*", node.value)):
            yield node.value


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch._C import Graph",
        "import torch; torch._C.Graph",
        "from torch import nn; nn.modules.module._global_forward_hooks",
        "module._parameters",
        "weight._version",
        "getattr(module, '_buffers')",
        "'torch._dynamo' in sys.modules",
        "class Layer(Module):\n def _apply(self): ...",
    ],
)
def test_the_search_finds_each_kind_of_use(source):
    assert list(private_uses(source))


def test_code_that_may_be_compiled_asks_our_own_is_exporting():
    files = [path for package in ("operators", "families") for path in (SOURCE / package).rglob("*.py")]
    assert [path for path in files if "torch.compiler.is_exporting" in path.read_text("utf-8")] == []


def test_no_other_package_has_one():
    files = [path for path in SOURCE.rglob("*.py") if SOURCE / "_torch" not in path.parents]
    found = {str(path.relative_to(SOURCE)): set(private_uses(path.read_text("utf-8"))) for path in files}
    assert len(found) > 100
    assert {path: names for path, names in found.items() if names} == {}
