"""Writes made-up scans for three sites, as scans/SITE/CLASS/*.png. Half of them have a bright spot."""

from pathlib import Path

import numpy as np
from PIL import Image

random = np.random.default_rng(0)
rows, columns = np.indices((32, 32))
for site, brightness in {"north": 80, "south": 100, "east": 120}.items():
    for number in range(80):
        label, (row, column) = ("clear", "spot")[number % 2], random.uniform(6, 26, 2)
        spot = 90 * np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / 12)
        scan = random.normal(brightness, 15, rows.shape) + spot * (label == "spot")
        folder = Path("scans", site, label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scan.clip(0, 255).astype(np.uint8)).save(folder / f"{number:02}.png")
