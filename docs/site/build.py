"""Builds the manual as a site in build/site. `make docs` runs this.

The pages are written to be read in the checkout, and link to files outside docs/. So the site is
made from a copy that has the checkout's layout, and a page for each source file that is linked.
"""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
STAGE = ROOT / "build" / "site-source"
PAGES = STAGE / "pages"
SITE = ROOT / "build" / "site"

LINKED_PATH = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
PICTURES = {".svg", ".png"}


def write(file: Path, content: bytes) -> None:
    """Gives the site this content, at the place that `file` has in the checkout."""
    copy = PAGES / file.relative_to(ROOT)
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(content)


def listing(source: Path) -> bytes:
    """A page that shows a source file."""
    title, language = source.relative_to(ROOT), source.suffix.removeprefix(".")
    return f"# {title}\n\n````{language}\n{source.read_text()}````\n".encode()


def stage_page(page: Path, staged: set[Path]) -> None:
    """Copies the page, and all that it links to."""
    if page in staged:
        return
    staged.add(page)

    def link_on_site(link: re.Match[str]) -> str:
        target = (page.parent / link[0]).resolve()
        if not target.is_file():
            return link[0]  # the generator reports it, with its line
        if target.suffix == ".md":
            stage_page(target, staged)
        elif target.suffix in PICTURES:
            write(target, target.read_bytes())
        else:
            write(target.with_name(f"{target.name}.md"), listing(target))
            return f"{link[0]}.md"
        return link[0]

    text = LINKED_PATH.sub(link_on_site, page.read_text())
    # GitHub needs a bar in a table's code escaped, but the generator would show the backslash.
    text = re.sub(r"^\|.*", lambda row: re.sub("`[^`]*`", unescaped, row[0]), text, flags=re.M)
    write(page, text.encode())


def unescaped(code: re.Match[str]) -> str:
    return code[0].replace(r"\|", "|")


def stage_package() -> None:
    """Joins the source folders into one package, as installing does."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package, folder in project["tool"]["setuptools"]["package-dir"].items():
        copy = STAGE.joinpath(*package.split("."))
        shutil.copytree(ROOT / folder, copy, ignore=shutil.ignore_patterns("__pycache__"))
    # The names that are imported at first use are written only in the stubs.
    for stub in STAGE.rglob("__init__.pyi"):
        stub.replace(stub.with_suffix(".py"))


def main() -> None:
    for folder in (STAGE, SITE):
        shutil.rmtree(folder, ignore_errors=True)
    staged: set[Path] = set()
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        stage_page(page, staged)
    stage_package()
    shutil.copy(HERE / "zensical.toml", STAGE)
    shutil.copy(HERE / "style.css", PAGES)

    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    if subprocess.run(command, cwd=STAGE).returncode:
        sys.exit("The site has faults, which are listed above.")
    (STAGE / "site").rename(SITE)
    print(f"To read it: python3 -m http.server --bind 127.0.0.1 -d {SITE.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
