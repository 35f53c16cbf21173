"""Executes notebooks without changing them: `notebooks.py NOTEBOOK... [--pictures FOLDER]`."""

import argparse
import base64
from pathlib import Path

import nbclient
import nbformat


def execute(path: Path, pictures: Path | None) -> None:
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, timeout=1200)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    print("".join(output.text for output in outputs if output.get("name") == "stdout"))
    drawn = [
        output.data["image/png"] for output in outputs if "image/png" in output.get("data", {})
    ]
    assert drawn, f"{path} drew nothing"
    for number, picture in enumerate(drawn if pictures else []):
        (pictures / f"{path.stem}_{number}.png").write_bytes(base64.b64decode(picture))
    print(f"{path} ran, and drew {len(drawn)} pictures.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--pictures", type=Path, help="a folder to save what they draw in")
    arguments = parser.parse_args()
    for notebook in arguments.notebooks:
        execute(notebook, arguments.pictures)
