"""The plot style, the provenance footer, and reproducible PDF and PNG encoding."""

import io
import textwrap
import zlib
from collections import UserDict
from typing import Any

from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.transforms import Bbox
from PIL import Image

from minmax.plotting import CONTOUR_COLOR, FOREGROUND_COLOR, METHOD_COLORS

WIDTH = 6.5  # inches: the text width of a printed page
INK, GREY, PALE = FOREGROUND_COLOR, "#666666", CONTOUR_COLOR

# Okabe and Ito's palette. A variant that never shares a panel with its method keeps the method's color.
VARIANT_STYLES = {
    "stated": ("Accept/reject, stated", METHOD_COLORS["AcceptReject"]),
    "released": ("Accept/reject, released", "#56B4E9"),
    "annealed": ("Accept/reject, annealed", "#332288"),
    "deltas": ("Accept/reject, stated", METHOD_COLORS["AcceptReject"]),
    "gaussian": ("Gaussian proposals", METHOD_COLORS["AcceptReject"]),
    "gradient": ("Gradient proposals", "#332288"),
    "gda": ("GDA", METHOD_COLORS["GDA"]),
    "gda-k6": ("GDA, k = 6", "#E69F00"),
    "gda-adagrad": ("GDA, Adagrad", "#E69F00"),
    "omd": ("OMD", METHOD_COLORS["OMD"]),
    "omd-control": ("OMD on GDA's networks", "#882255"),
    "unrolled": ("Unrolled", METHOD_COLORS["Unrolled"]),
    "cesp": ("CESP", METHOD_COLORS["CESP"]),
    "cesp-adagrad": ("CESP, Adagrad", "#004D40"),
    "cesp-power": ("CESP, power iteration", "#332288"),
    "recommended": ("Recommended", "#009E73"),
    "released-tuned": ("Released, tuned", "#332288"),
    "gda-tuned": ("GDA, tuned", "#882255"),
    "coin": ("Coin", INK),
    "forward": ("Stated sign", "#CC79A7"),
    "fresh": ("Two batches", "#332288"),
    "paired": ("One batch", "#CC79A7"),
    "undo-players": ("Undo x and y", "#332288"),
    "undo-all": ("Undo x, y and moments", "#CC79A7"),
    "released-k1": ("Released, k = 1", "#332288"),
    "released-k3": ("Released, k = 3", "#CC79A7"),
}
FALLBACK_COLORS = ("#44AA99", "#AA4499", "#117733", "#CC6677", "#661100", "#6699CC")


class _Labels(UserDict[str, str]):
    def __missing__(self, variant: str) -> str:
        return variant


class _Colors(UserDict[str, str]):
    def __missing__(self, variant: str) -> str:
        return FALLBACK_COLORS[zlib.crc32(variant.encode()) % len(FALLBACK_COLORS)]


LABELS = _Labels({variant: label for variant, (label, _) in VARIANT_STYLES.items()})
COLORS = _Colors({variant: color for variant, (_, color) in VARIANT_STYLES.items()})

RC_PARAMS: dict[str, Any] = {
    "figure.figsize": (WIDTH, 2.6),
    "figure.dpi": 120,
    "figure.constrained_layout.use": True,
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7.5,
    "legend.frameon": False,
    "legend.columnspacing": 1.4,
    "legend.handletextpad": 0.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "contour.negative_linestyle": "solid",
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "pdf.compression": 9,
}


def add_provenance_footer(figure: Figure, text: str) -> None:
    """Add a footer to `figure` and freeze its layout. `text` wraps at its " · " separators where it can."""
    fields = (field.replace(" ", "\N{NO-BREAK SPACE}") for field in text.split(" · "))
    lines = textwrap.wrap(" · ".join(fields), 120, break_on_hyphens=False)
    footer_height = 0.08 + 0.12 * len(lines)
    height = figure.get_figheight() + footer_height
    figure.set_figheight(height)
    figure.text(0.008, 0.04 / height, "\n".join(lines), va="bottom", size=7, color=GREY, parse_math=False)
    freeze_layout(figure, bottom=footer_height / height)


def freeze_layout(figure: Figure, bottom: float = 0) -> None:
    """Lay out the axes above `bottom`, and round their positions, whose last digits vary by process."""
    ConstrainedLayoutEngine(compress=True, rect=(0, bottom, 1, 1 - bottom)).execute(figure)
    figure.set_layout_engine(None)
    for axes in figure.axes:
        axes.set_position(Bbox(axes.get_position(original=True).get_points().round(4)))


def encode_pdf(figure: Figure, dpi: int) -> bytes:
    """Return `figure` as a PDF without a timestamp. `dpi` applies to its raster parts."""
    stream = io.BytesIO()
    figure.savefig(stream, format="pdf", dpi=dpi, metadata={"CreationDate": None})
    return stream.getvalue()


def encode_png(figure: Figure, dpi: int) -> bytes:
    """Return `figure` as a PNG. Without RGB images it gets a palette, which takes a third of the space."""
    uncompressed, compressed = io.BytesIO(), io.BytesIO()
    figure.savefig(uncompressed, format="png", dpi=dpi, pil_kwargs={"compress_level": 0})
    bitmap = Image.open(uncompressed).convert("RGB")
    if all(len(image.get_shape()) == 2 for axes in figure.axes for image in axes.images):
        bitmap = bitmap.quantize(256, Image.Quantize.MEDIANCUT, dither=Image.Dither.NONE)
    bitmap.save(compressed, "png", dpi=(dpi, dpi))
    return compressed.getvalue()
