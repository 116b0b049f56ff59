"""The shape of the code, as docs/architecture.md describes it."""

import ast
import graphlib
import itertools
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from asr.__main__ import COMMANDS
from asr.runs.folder import RunFolder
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


def test_the_top_holds_only_commands():
    assert {path.stem for path in PACKAGE.glob("[!_]*.py")} == set(COMMANDS)


def test_the_tests_mirror_the_source():
    folders = {
        path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/*/**/test_*.py")
    }
    assert {folder.parts[0] for folder in folders} == FOLDERS
    assert [folder for folder in folders if not (PACKAGE / folder).is_dir()] == []


def test_only_the_run_folder_names_a_runs_files():
    """A tokeniser names its own files, and an export those of its format."""
    folder = RunFolder(Path("run"))
    names = {path.name for path in vars(folder).values() if isinstance(path, Path) and path.suffix}
    names |= {"model.checkpoint", "model.checkpoint.best", "checkpoints"}
    named = {
        (module, node.value)
        for module, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in names
    }
    others = {"asr.text.preprocessor", "asr.text.published", "asr.models.pretrained.hub"}
    others |= {"asr.wordpieces", "asr.exports.sherpa", "asr.exports.sherpa_transducer"}
    assert {module for module, _ in named} == {"asr.runs.folder", *others}
    of_others = {name for module, name in named if module in others}
    assert of_others == {"text.json", "tokens.txt", "tokens.model", "lexicon.txt", "tokenizer.json"}


def test_only_the_frame_task_and_its_users_assume_a_class_a_frame():
    by_frame = {"asr.criteria", "asr.criteria.lattice", "asr.decoding.paths", "asr.tasks.frames"}
    users = {module for module in SOURCES if imports_of(module) & by_frame}
    allowed = "asr.tasks.", "asr.criteria", "asr.alignment.", "asr.exports."
    searches = {"asr.decoding.beam", "asr.decoding.paths"}
    assert {module for module in users if not module.startswith(allowed)} == searches


def test_importing_the_package_changes_nothing_in_the_process():
    program = """
import filelock, numba, torch, torch.distributed
import importlib, logging, os, signal, sys, warnings
def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    settings = torch.get_num_threads(), torch.initial_seed(), logging.root.handlers.copy()
    return dict(os.environ), list(sys.meta_path), list(sys.path), handlers, settings
before, hooked = state(), []
os.register_at_fork = lambda **_: hooked.append(sys._getframe(1).f_globals["__name__"])
for name in sys.argv[1:]:
    importlib.import_module(name)
assert state() == before and not [name for name in hooked if name.startswith("asr")]
"""
    modules = [name for name in SOURCES if name != "asr.support.by_path" and ".cuda" not in name]
    subprocess.run([sys.executable, "-c", program, *modules], cwd=ROOT, check=True)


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
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    needs = [project["dependencies"], *(extras[k] for k in extras.keys() - {"bench", "granite"})]
    assert not re.search("torchaudio|editdistance", str(needs))
    files = [*ROOT.glob("asr/**/*.py"), *ROOT.glob("tools/*.py")]
    texts = {path.name: path.read_text(encoding="utf-8") for path in files}
    # One is a baseline, and the other exports Granite, whose features transformers takes from it.
    users = {name for name, text in texts.items() if re.search("torchaudio|editdistance", text)}
    assert users == {"bench_transducer.py", "pipeline.py"}


def test_no_version_is_allowed_that_is_known_to_fail():
    """pympi-ling 1.70 doubles a TextGrid's quotes, and onnxscript 0.5 fails to import."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    needs = itertools.chain(*extras["optional-dependencies"].values())
    allowed = {need.name: need.specifier for need in map(Requirement, needs)}
    assert "1.70" not in allowed["pympi-ling"] and "0.5.7" not in allowed["onnxscript"]
