"""The manual's links, paths, commands and lists match the repository."""

import pkgutil
import re
import runpy
import shlex
from importlib import import_module
from pathlib import Path

import pytest
import tomlkit

import npufit
from npufit.building import repairs
from npufit.cli.parser import make_parser

import surface

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PATHS = [*DOCS.rglob("*.md"), *ROOT.glob("*.md"), *ROOT.glob("examples/*/README.md")]
PAGES = {path: path.read_text(encoding="utf-8") for path in PATHS}
FOR_DEVELOPERS = [DOCS / "architecture.md", DOCS / "development.md"]
FOLDERS = ("benchmarks", "docs", "examples", "src", "tests")


def found(pattern, pages=PAGES):
    matches = [(page, match) for page in pages for match in re.findall(pattern, PAGES[page], re.M)]
    assert matches, pattern
    return matches


def test_the_generated_pages_are_current():
    pages = runpy.run_path(DOCS / "generate.py")["pages"]()
    assert sorted(pages) == ["limits.md", "python.md", "rules.md"]
    for name, text in pages.items():
        assert PAGES[DOCS / name] == text, "run docs/generate.py"


def test_each_link_leads_somewhere():
    for page, (file, anchor) in found(r"\]\((?!https:)([^)#]*)#?([^)]*)\)"):
        target = page.parent / file if file else page
        assert target.exists(), (page, file)
        titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles]
        assert anchor in anchors, (page, file)


def test_the_readme_links_to_each_page():
    linked = {ROOT / file for _, file in found(r"\]\((docs/[^)#]*\.md)", [ROOT / "README.md"])}
    assert linked == {*DOCS.rglob("*.md")}


def test_each_path_of_the_repository_exists():
    """A path may leave out its first folders. One with a word in capitals is a pattern."""
    files = [path for name in FOLDERS for path in ROOT.glob(f"{name}/**/*.*")]
    names = "".join(f"/{path.relative_to(ROOT)}/\n" for path in files if path.suffix != ".pyc")
    named = found(rf"(?:`|python )((?:{'|'.join(FOLDERS)})/[a-z\d_./-]+|[a-z\d_/]+\.py)[` \n]")
    named += found(r"`([a-z_]+/[a-z\d_./-]*)`", FOR_DEVELOPERS)
    missing = {(page.name, path) for page, path in named if f"/{path.rstrip('/')}/" not in names}
    # A folder of a bundle, and a tool of Ascend's.
    assert not missing - {("development.md", "sim/"), ("diff.md", "msaccucmp.py")}


def test_each_command_line_parses():
    parser = make_parser()
    blocks = "".join(block for _, block in found(r"^ *```sh\n([^`]*)`")).replace("\\\n", "")
    lines = re.findall(r"^ *npufit ([^&\n]*)", blocks, re.M)
    assert len(lines) > 50
    for line in lines:
        assert parser.parse_args(shlex.split(line, comments=True)).function in npufit.__all__


def test_the_repairs_have_their_order_and_their_numbers():
    orders = {
        module.name: import_module(f"{repairs.__name__}.{module.name}").REPAIR.order
        for module in pkgutil.iter_modules(repairs.__path__)
    }
    table = [name for _, name in found(r"^\| `(\w+)` \|", [DOCS / "architecture.md"])]
    assert [name for name in table if name in orders] == sorted(orders, key=orders.get)
    ((_, ends),) = found(r"shipped ones have (\d+) to (\d+)", FOR_DEVELOPERS)
    assert [int(end) for end in ends] == [min(orders.values()), max(orders.values())]


def test_the_table_of_folders_has_them_in_the_order_of_the_imports():
    folders = {path.parent.name for path in ROOT.glob("src/npufit/*/__init__.py")}
    settings = tomlkit.parse((ROOT / "pyproject.toml").read_text())
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    depth = {name: index for index, layer in enumerate(layers) for name in layer.split(" | ")}
    cells = [name for _, name in found(r"^\| `(\w+)/?` \|", FOR_DEVELOPERS)]
    listed = list(dict.fromkeys(name for name in cells if name in folders))
    assert {*listed} == folders
    assert listed == sorted(listed, key=depth.get)


def test_the_commands_page_has_each_command_and_each_option():
    lines = list(surface.command_lines())
    page = [DOCS / "commands.md"]
    assert {words[0] for words in lines} <= {name for _, name in found(r"^\| `(\w+)", page)}
    options = {word for words in lines for word in words if word.startswith("--")} - {"--output"}
    assert options == {option for _, option in found(r"`(--[a-z-]+)", page)}


def test_each_code_is_one_that_explain_knows():
    codes = {explanation.code for explanation in npufit.explain().codes}
    assert not {code for _, code in found(r"\bNF\d{3}\b")} - codes


@pytest.mark.parametrize("page", [DOCS / "targets.md", ROOT / "README.zh.md"], ids=["en", "zh"])
def test_the_table_of_targets_has_each_one(page):
    cells = " ".join(cell for _, cell in found(r"^\| (`[a-z].*?) \|", [page]))
    toolchains = {sdk.name for sdk in npufit.sdk_list().sdks} | {"atc"}
    shipped = {path.name for path in ROOT.glob("src/npufit/vendors/*/profiles/*/") if path.is_dir()}
    shipped |= {path.name for path in ROOT.glob("src/npufit/profiles/data/*/")}
    assert {*re.findall(r"`([\w-]+)`", cells)} - toolchains == shipped
