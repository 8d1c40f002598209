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

# Code is matched too, so that nothing in it is taken for a link.
CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|(?<=\]\()(?P<path>[\w./-]+)(?=[#)])", re.DOTALL)
PICTURES = {".svg", ".png"}


def write(file: Path, content: bytes) -> None:
    """Gives the site this content, at the place that `file` has in the checkout."""
    copy = PAGES / file.relative_to(ROOT)
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(content)


def stage_source(source: Path) -> None:
    """Makes a page that shows a source file, or that lists a folder's files."""
    if source.is_dir():
        files = [file for file in sorted(source.glob("[!.]*")) if file.is_file()]
        body = "\n".join(f"- [{file.name}]({source.name}/{file.name}.md)" for file in files)
        for file in files:
            stage_source(file)
    else:
        body = f"````{source.suffix.removeprefix('.')}\n{source.read_text()}````"
    page = f"# {source.relative_to(ROOT)}\n\n{body}\n"
    write(source.with_name(f"{source.name}.md"), page.encode())


def stage_page(page: Path, staged: set[Path]) -> None:
    """Copies the page, and all that it links to."""
    if page in staged:
        return
    staged.add(page)

    def link_on_site(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        target = (page.parent / match["path"]).resolve()
        is_source = target.suffix not in {".md", *PICTURES}
        if not target.exists():
            pass  # the generator reports the link, with its line
        elif is_source:
            stage_source(target)
        elif target.suffix in PICTURES:
            write(target, target.read_bytes())
        else:
            stage_page(target, staged)
        return f"{match['path'].rstrip('/')}.md" if is_source else match["path"]

    text = CODE_OR_LINK.sub(link_on_site, page.read_text())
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
