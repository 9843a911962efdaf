"""The paths of the notebooks and shipped results: beside the package in a checkout, inside it in a wheel."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).parent
IN_CHECKOUT = not (_PACKAGE / "_shipped").is_dir()
ROOT = _PACKAGE.parent if IN_CHECKOUT else _PACKAGE / "_shipped"
NOTEBOOKS = ROOT / "notebooks"
RECORDS = ROOT / "figures" / "records"


def get_records_directory() -> Path:
    """Return the directory that `scale="shipped"` loads: MINMAX_RECORDS if it is set, or else `RECORDS`."""
    return Path(os.environ.get("MINMAX_RECORDS") or RECORDS).expanduser()
