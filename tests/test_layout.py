"""The shape of the code, as docs/architecture.md describes it."""

import ast
import collections
import graphlib
import itertools
import re
import tomllib

from packaging.requirements import Requirement

from asr.__main__ import COMMANDS
from asr.criteria.registry import CRITERIA
from asr.models.registry import MODELS
from tests.helpers import ROOT

PACKAGE = ROOT / "asr"
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in PACKAGE.rglob("*.py")
}
FOLDERS = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
MANUAL = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


def imports_of(module):
    """Our modules that this one imports, also inside functions and for types alone."""
    names = set()
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            names |= {name if name in SOURCES else node.module for name in inner}
    return names & SOURCES.keys()


def folder_of(module):
    return name if (name := [*module.split("."), ""][1]) in FOLDERS else "commands"


def test_imports_point_down_the_manuals_table_of_all_folders():
    layers = ["commands", *re.findall(r"^\| `(\w+)/` \|", MANUAL, re.MULTILINE)]
    assert sorted(layers[1:]) == sorted(FOLDERS)
    upwards = [
        f"{module} imports {other}"
        for module in SOURCES
        for other in imports_of(module)
        if layers.index(folder_of(other)) < layers.index(folder_of(module))
    ]
    assert upwards == []


def test_no_imports_form_a_circle():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in SOURCES})
    assert len(list(order.static_order())) == len(SOURCES)


def test_folders_are_small_and_the_top_holds_only_commands():
    sizes = collections.Counter(path.parent for path in PACKAGE.rglob("*.py"))
    del sizes[PACKAGE]  # `python -m asr.NAME` needs each command there.
    assert [folder for folder, size in sizes.items() if size > 15] == []
    assert {path.stem for path in PACKAGE.glob("[!_]*.py")} == set(COMMANDS)


def test_the_tests_mirror_the_source():
    folders = {
        path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/*/**/test_*.py")
    }
    assert {folder.parts[0] for folder in folders} == FOLDERS
    assert [folder for folder in folders if not (PACKAGE / folder).is_dir()] == []


def test_only_their_own_folders_know_one_model_or_criterion_from_another():
    specific = {*MODELS, *CRITERIA, "TDS", "TDS2d", "RNN", "Conformer", "Pretrained"}
    specific |= {"CTC", "ASG", "Transducer", "TDSBlock", "ConformerBlock"}
    found = {
        (module, value)
        for module, tree in SOURCES.items()
        if folder_of(module) not in ("models", "criteria")
        for node in ast.walk(tree)
        for value in (getattr(node, field, None) for field in ("id", "attr", "name", "value"))
        if isinstance(value, str) and value in specific
    }
    # The default of criterion_type, and PyTorch's own `cudnn.rnn`.
    assert found == {("asr.config.schema", "ctc"), ("asr.distributed.device", "rnn")}


def test_no_two_types_share_a_name():
    """But for the CPU's and the GPU's form of one kernel."""
    names = collections.Counter(
        node.name
        for module, tree in SOURCES.items()
        if ".cuda" not in module
        for node in tree.body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_the_manuals_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            titles = (
                re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                if anchor
                else []
            )
            slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert not anchor or anchor in slugs, f"{page.name}: {name}#{anchor}"


def test_nothing_needs_torchaudio_or_a_compiler():
    """torchaudio imports only beside some builds of torch, and editdistance lacks wheels."""
    files = [ROOT / "pyproject.toml", *ROOT.glob("asr/**/*.py"), *ROOT.glob("tools/*.py")]
    assert [
        path
        for path in files
        if re.search("torchaudio|editdistance", path.read_text(encoding="utf-8"))
    ] == []


def test_no_version_is_allowed_that_is_known_to_fail():
    """pympi-ling 1.70 doubles a TextGrid's quotes, and onnxscript 0.5 fails to import."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    needs = itertools.chain(*extras["optional-dependencies"].values())
    allowed = {need.name: need.specifier for need in map(Requirement, needs)}
    assert "1.70" not in allowed["pympi-ling"] and "0.5.7" not in allowed["onnxscript"]
