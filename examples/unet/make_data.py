"""Writes made-up NIfTI volumes for three sites, each with one round lesion, its mask, and a manifest."""

from pathlib import Path

import nibabel
import numpy as np

random = np.random.default_rng(0)
grid = np.moveaxis(np.indices((16, 16, 16)), 0, -1)
for site in ("north", "south", "east"):
    folder, lines = Path("volumes", site), ["file,mask"]
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(16):
        mask = np.linalg.norm(grid - random.uniform(5, 11, 3), axis=-1) < random.uniform(3, 5)
        volume = random.normal(40, 20, mask.shape) + 60 * mask
        files = {f"{number:02}.nii.gz": volume.astype("f4"), f"{number:02}-mask.nii.gz": mask.astype("u1")}
        for name, values in files.items():
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / name)
        lines.append(",".join(files))
    (folder / "manifest.csv").write_text("\n".join(lines) + "\n")
