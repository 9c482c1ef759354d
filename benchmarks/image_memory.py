"""Peak memory of a site with ten times the images.

    python benchmarks/image_memory.py [--images 500] [--side 224] [--train]

Each case runs in a new process: three sites read, decode and agree, then pass once over all their samples.
With --train it is a whole simulation, of one round.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

READ = """
import sys
from medquorum.data import cut
from medquorum.data.images.listing import read_images
from medquorum.data.options import DataOptions
from medquorum.methods.schema import prepare
from tests.plain import together

options = DataOptions(kind="images")
parts = cut.evenly(read_images(sys.argv[1], options), options, 3)
for end in together(lambda sites, own: prepare(sites, own, options, "classes", 1), parts).values():
    for start in range(0, len(end.rows), 32):
        end.rows.images.batch(slice(start, start + 32))
"""


def image(number: int, side: int) -> np.ndarray:
    coarse = np.random.default_rng(number).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((side, side), Image.Resampling.NEAREST))


def write_folders(path: Path, count: int, side: int) -> Path:
    for number in range(count):
        (path / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image(number, side)).save(path / str(number % 2) / f"{number}.jpg")
    return path


def write_npz(path: Path, count: int, side: int) -> Path:
    """An image at a time: a child's peak starts from this process's."""
    with zipfile.ZipFile(
        path := path.with_suffix(".npz"), "w", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as archive:
        with archive.open("images.npy", "w", force_zip64=True) as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (count, side, side, 3)}
            np.lib.format.write_array_header_1_0(file, header)
            for number in range(count):
                file.write(image(number, side).tobytes())
        with archive.open("labels.npy", "w") as file:
            np.save(file, np.arange(count) % 2)
    return path


def measure(command: list[object]) -> tuple[float, float]:
    """Peak resident megabytes (as Linux counts them), and CPU seconds."""
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("the run failed")
    return usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--train", action="store_true")
    args = parser.parse_args()
    print("| Source | Images | Pixels (MB) | Peak memory (MB) | CPU (s) |\n|---|---|---|---|---|")
    for name, write in (("JPEG folders", write_folders), ("compressed .npz", write_npz)):
        for count in (args.images, 10 * args.images):
            with tempfile.TemporaryDirectory() as scratch:
                source, study = write(Path(scratch, "set"), count, args.side), Path(scratch, "study.toml")
                study.write_text('[data]\nkind = "images"\n[training]\nrounds = 1\n')
                simulate = [
                    "-m",
                    "medquorum",
                    "simulate",
                    study,
                    source,
                    "--sites",
                    3,
                    "--out",
                    f"{scratch}/run",
                ]
                peak, seconds = measure(simulate if args.train else ["-c", READ, source])
            print(
                f"| {name} | {count:,} | {count * args.side**2 * 3 / 1e6:,.0f} | {peak:.0f} | {seconds:.1f} |"
            )


if __name__ == "__main__":
    main()
