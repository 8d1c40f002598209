"""Four small corpora for pretraining.py: `python examples/write_corpora.py FOLDER`."""

import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from feedline.datasets.arrays.token_files import write_megatron


def texts(line: str, part: int) -> list[str]:
    return [line.format(n, 2 * n) * (n % 9) for n in range(400 * part, 400 * (part + 1))]


def write_corpora(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for part in range(6):
        table = pa.table({"text": texts("Page {} links to page {}. ", part)})
        pq.write_table(table, folder / f"web-{part}.parquet", row_group_size=100)
        for name, line in ("code", "x = f({}, {})\n"), ("math", "Twice {} is {}. "):
            lines = [json.dumps({"text": text}) + "\n" for text in texts(line, part)]
            with pa.output_stream(folder / f"{name}-{part}.jsonl.zst") as file:
                file.write("".join(lines).encode())
    chapters = [list(text.encode() * 3) for text in texts("Chapter {}, verse {}. ", 0) if text]
    write_megatron(folder / "books", chapters)


if __name__ == "__main__":
    write_corpora(Path(sys.argv[1]))
