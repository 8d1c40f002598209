"""Four small corpora for pretraining.py: `python examples/write_corpora.py FOLDER`."""

import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def texts(line: str, part: int) -> list[str]:
    return [line.format(n, 2 * n) * (1 + n % 4) for n in range(400 * part, 400 * (part + 1))]


def write_corpora(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for part in range(6):
        for name, line in (
            ("web", "Page {} links to page {}. "),
            ("books", "Chapter {}, verse {}. "),
        ):
            table = pa.table({"text": texts(line, part)})
            pq.write_table(table, folder / f"{name}-{part}.parquet", row_group_size=100)
        for name, line in ("code", "x = f({}, {})\n"), ("math", "Twice {} is {}. "):
            lines = [json.dumps({"text": text}) + "\n" for text in texts(line, part)]
            with pa.output_stream(folder / f"{name}-{part}.jsonl.zst") as file:
                file.write("".join(lines).encode())


if __name__ == "__main__":
    write_corpora(Path(sys.argv[1]))
