import ast
import re

from tests.helpers import ROOT

LAYERS = [
    {"config"}, {"text", "native"}, {"models", "criteria", "data"}, {"decoding", "reporting"},
    {"engine"}, {"inference", "sweeps"},
]  # fmt: skip


def test_imports_point_one_way():
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    faults = []
    for package in level:
        for path in (ROOT / "asr" / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("asr."):
                    other = node.module.split(".")[1]
                    if other != package and level.get(other, -1) >= level[package]:
                        faults.append(f"{path.relative_to(ROOT)} imports {node.module}")
    assert faults == []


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
            slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]
            assert not anchor or anchor in slugs, f"{page.name}: {name}#{anchor}"


def test_nothing_needs_torchaudio_or_a_compiler():
    """torchaudio imports only beside some builds of torch, and editdistance lacks wheels."""
    files = [ROOT / "pyproject.toml", *ROOT.glob("asr/**/*.py"), *ROOT.glob("tools/*.py")]
    assert [
        path
        for path in files
        if re.search("torchaudio|editdistance", path.read_text(encoding="utf-8"))
    ] == []
