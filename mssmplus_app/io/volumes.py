"""Volumes of the head, hippocampus, amygdala and ventricles, from a reconstruction's ``stats/aseg.stats``."""

import re
from pathlib import Path

# By SegId, since the names differ between versions. The ventricles are the lateral ones with their inferior horns.
STRUCTURES = {"hippocampus_mm3": (17, 53), "amygdala_mm3": (18, 54), "ventricles_mm3": (4, 5, 43, 44)}
VOLUMES = ("etiv_mm3", *STRUCTURES)
ETIV = re.compile(rb"^# *Measure +EstimatedTotalIntraCranialVol,.*, *(\d+\.?\d*) *, *mm", re.MULTILINE)
ROW = re.compile(rb"^ *\d+[ \t]+(\d+)[ \t]+[\d.]+[ \t]+(\d+\.?\d*)[ \t]+\S", re.MULTILINE)  # SegId and Volume_mm3
MAX_BYTES = 2**20


def read_volumes(folder: Path | str) -> dict[str, float | None]:
    """Read the volumes that FreeSurfer (5.3 to 8) or FastSurfer measured.

    Parameters
    ----------
    folder : path
        One person's reconstruction, which holds ``stats/aseg.stats``.

    Returns
    -------
    dict
        ``etiv_mm3``, and ``hippocampus_mm3``, ``amygdala_mm3`` and ``ventricles_mm3`` of both sides together. A volume
        is None if the file is missing or does not give it for both sides.

    Examples
    --------
    >>> read_volumes("a/folder/without/stats")
    {'etiv_mm3': None, 'hippocampus_mm3': None, 'amygdala_mm3': None, 'ventricles_mm3': None}
    """
    try:
        with Path(folder, "stats/aseg.stats").open("rb") as file:
            content = file.read(MAX_BYTES)
    except OSError:
        content = b""
    etiv, rows = ETIV.search(content), {int(seg_id): float(mm3) for seg_id, mm3 in ROW.findall(content)}
    volumes = {"etiv_mm3": (round(float(etiv[1]), 1) or None) if etiv else None}
    for name, seg_ids in STRUCTURES.items():
        # A side with no volume was not segmented. Only the inferior horns are ever too small to be seen.
        is_whole = all(seg_id in rows and (rows[seg_id] > 0 or seg_id in (5, 44)) for seg_id in seg_ids)
        volumes[name] = round(sum(rows[seg_id] for seg_id in seg_ids), 1) if is_whole else None
    return volumes
