"""Draw the manual's pictures again: `python -m tools.pictures [name ...]`.

A recipe's picture comes from the code on its page, and one of the gallery's from its example.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from tests.blocks import ROOT, program


def programs() -> dict[Path, str]:
    """The code that saves each picture in its working directory."""
    recipes = sorted((ROOT / "docs" / "recipes").glob("*.md"))
    gallery = sorted((ROOT / "docs" / "gallery").glob("*.png"))
    return {page.with_suffix(".png"): program(page) for page in recipes} | {
        picture: (ROOT / "examples" / f"{picture.stem}.py").read_text("utf-8")
        for picture in gallery
    }


def draw(picture: Path, code: str) -> None:
    """Run the code in a process and a folder of its own, so that no style or file is left over."""
    env = os.environ | {"MPLBACKEND": "agg", "PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(code, "utf-8")
        subprocess.run([sys.executable, "program.py"], cwd=folder, env=env, check=True)
        with Image.open(
            Path(folder, picture.name)
        ) as drawn:  # a palette takes a third of the space
            drawn.convert("RGB").quantize(256).save(picture, optimize=True)


def main() -> None:
    found = {picture.stem: (picture, code) for picture, code in programs().items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(found)}; by default all")
    names = parser.parse_args().names or list(found)
    if unknown := [name for name in names if name not in found]:
        parser.error(f"there is no picture {unknown[0]!r}, only {', '.join(found)}")
    for picture, code in map(found.__getitem__, names):
        draw(picture, code)
        print(f"Wrote {picture.relative_to(ROOT)}, of {picture.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
