"""One scan's Grad-CAM file and its page."""

import io
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from nibabel.affines import apply_affine
from PIL import Image

from adstage.anatomy.plausibility import spoken
from adstage.anatomy.reference import Reference, shipped_reference
from adstage.anatomy.segmenter import NUMBERS
from adstage.anatomy.volumes import Measurement
from adstage.data.prepared import Prepared, usable
from adstage.explain.gradcam import Explanation
from adstage.files import safe_name, write_bytes, write_text
from adstage.ledger import Ledger
from adstage.machine import parallel_map
from adstage.model.inputs import PrepareScan
from adstage.model.store import Model
from adstage.preprocess.atlas import HOW_TO_GET, REGIONS, region_shares
from adstage.preprocess.geometry import Volume
from adstage.preprocess.reading import read_picture
from adstage.preprocess.t1 import Aligned
from adstage.report import brains, charts
from adstage.report.page import Link, Picture, Rows, Section
from adstage.report.sheet import Sheet
from adstage.report.verdicts import Verdict

GALLERY = 6
QUALITY = {
    "voxel_mm": "Longest voxel side (mm)",
    "coverage": "Brain covered",
    "snr": "Signal to noise",
    "overlap": "Overlap with the template",
    "fit": "Correlation with the template",
    "contrast": "White to grey contrast",
    "sharpness": "Sharpness",
    "usable_seconds": "Usable time (s)",
    "mean_displacement": "Mean displacement (mm)",
    "t1_fit": "Fit to the T1w",
    "least_region_coverage": "Least covered region",
}
STRUCTURES = (*(spoken(name) for name in NUMBERS), "other tissue and fluid")
NO_ATLAS = f"For the regions of the AAL atlas, {HOW_TO_GET}."


def quality_rows(figures: dict[str, float]) -> Rows:
    return [{title: f"{figures[name]:.2f}" for name, title in QUALITY.items() if name in figures}] if figures else []


def structure_shares(heat: Volume, labels: Volume) -> np.ndarray:
    """The share of a map in template space that each of STRUCTURES holds."""
    sums = torch.bincount(labels.on(heat.grid, "nearest").data.long().flatten(), heat.data.flatten(), 256).numpy()
    inside = sums[list(NUMBERS.values())]
    return np.append(inside, sums[0]) / max(sums.sum(), 1e-12)


def _largest(kind: str, names: Sequence[str], shares: dict[str, np.ndarray]) -> Rows:
    """The ten names with the largest share in any column, if there is more than one name."""
    if len(names) < 2 or not shares:
        return []
    top = np.max(list(shares.values()), axis=0)
    order = [index for index in np.argsort(-top)[:10] if top[index] >= 0.0005]
    return [{kind: names[i], **{column: f"{values[i]:.1%}" for column, values in shares.items()}} for i in order]


class ScanReports:
    """The Grad-CAM handler's writer: gradcam/SCAN and scan_reports/SCAN.html, and a summary over the group.

    Args:
        measure: put volumes and the segmentation in the pages, if the model reads T1w volumes.
    """

    def __init__(
        self, folder: Ledger, model: Model, prepare: PrepareScan, pages: bool = True, measure: bool = True
    ) -> None:
        self.folder, self.model, self.prepare, self.pages = folder, model, prepare, pages
        self.measures = measure and model.recipe.reads_t1w_volumes
        self.links: dict[str, Link] = {}
        self.verdicts: dict[str, Verdict] = {}
        self.gallery: list[Picture] = []
        self.latest = ""
        self.shares: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))

    @property
    def reference(self) -> Reference:
        return self.model.recipe.known.reference or shipped_reference()

    def measure_each(self, items: Sequence[Prepared]) -> list[Measurement]:
        """All at once, so that each page finds its own in the cache. A scan that was refused stays so.

        An implausible segmentation casts doubt on the probability too, so it joins the scan's warnings.
        """
        if not self.measures:
            return []
        scans = [item.scan for item in usable(items)]
        found = iter(parallel_map(self.prepare.measure, scans, label="Measuring", scheduler=self.prepare.scheduler))
        measured = [next(found) if item.status == "ok" else Measurement(item.scan, item.status) for item in items]
        for item, own in zip(items, measured, strict=True):
            item.warnings += [doubt for doubt in own.facts.get("doubts", []) if doubt not in item.warnings]
        return measured

    def _share_tables(self, shares: dict[str, dict[str, np.ndarray]]) -> dict[str, Rows]:
        recipe = self.model.recipe
        names = {"AAL region": REGIONS, "Structure": STRUCTURES}
        names |= {"Image channel": tuple(recipe.channel_names), "Numeric input": tuple(recipe.numeric_names)}
        return {f"Share by {kind}": _largest(kind, names[kind], columns) for kind, columns in shares.items()}

    def _pictures(self, item: Prepared, maps: torch.Tensor, name: str) -> tuple[list[Section], Image.Image]:
        overlays = []
        for path, heat in zip(item.scan.images, maps.numpy(), strict=True):
            picture = read_picture(path)
            grey = np.asarray(picture) - np.asarray(picture).min()
            resized = Image.fromarray(heat).resize(picture.size, Image.Resampling.BILINEAR)
            overlays.append(brains.overlaid(grey / grey.max(), np.asarray(resized)))
        sheet = brains.tiled(overlays, 8)
        sheet.save(stream := io.BytesIO(), "png", compress_level=1)
        write_bytes(self.folder.free_file(f"gradcam/{name}", ".png"), stream.getvalue())
        sheet.thumbnail((1400, 4000))
        caption = "Pictures are shown as given; they do not record left and right."
        strongest = overlays[int(maps.flatten(1).sum(1).argmax())].copy()
        strongest.thumbnail((340, 340))
        return [Section("Grad-CAM", pictures=[brains.as_picture(sheet, caption)])], strongest

    def _map(self, aligned: Aligned, heat: Volume, name: str) -> Image.Image:
        """Write the map on the scan's own grid, and return a plane through its peak."""
        native, path = heat.on(aligned.field).data.numpy(), self.folder.free_file(f"gradcam/{name}", ".nii.gz")
        brains.write_nifti(path, native, np.array(aligned.facts["affine"]))
        peak = apply_affine(heat.affine, np.unravel_index(int(heat.data.argmax()), heat.grid.shape)).tolist()
        return brains.plane(aligned.brain, 1, peak, heat=heat, pixel=0.5)

    def _functional(self, item: Prepared) -> Section:
        assert item.functional is not None
        facts, displacement = item.functional.facts, item.functional["displacement"]
        measures = [{name: f"{facts['measures'][name]:.3f}" for name in self.model.recipe.graph_names[:6]}]
        pictures = [charts.connectivity_matrix(item.functional["matrix"])]
        if len(displacement):
            pictures.append(charts.motion(displacement, self.model.recipe.bold["max_displacement"]))
        tables = {"Graph measures": measures, "Quality": quality_rows(facts["quality"])}
        return Section("Functional connectivity", tables=tables, pictures=pictures)

    def _explain_image(self, sheet: Sheet, item: Prepared, explanation: Explanation) -> dict[str, np.ndarray]:
        """Write the map, add it to the sheet and perhaps the gallery, and return its shares by channel and region."""
        recipe, scan, name, shares = self.model.recipe, item.scan, safe_name(item.scan.name), {}
        if len(explanation.channel_shares) == len(recipe.channel_names):  # a transform may have made others
            shares["Image channel"] = explanation.channel_shares
        if sheet.aligned is None:
            sheet.sections, glance = self._pictures(item, explanation.maps, name)
        else:
            heat, sheet.evidence = (
                recipe.layout.paste(explanation.maps),
                recipe.layout.paste(explanation.evidence, np.nan),
            )
            glance = self._map(sheet.aligned, heat, name)
            if self.prepare.atlas:
                shares["AAL region"] = region_shares(heat, self.prepare.atlas)
            elif sheet.measured and sheet.measured.status == "ok":
                shares["Structure"] = structure_shares(heat, sheet.measured.template_labels())
        if len(self.gallery) < GALLERY:
            verdict, known = self.verdicts[scan.name], f"; labelled {scan.label}" if scan.label else ""
            caption = f"{scan.name}: {verdict.likeliest} ({verdict.probabilities.max():.2f}){known}"
            self.gallery.append(brains.as_picture(glance, caption))
        return shares

    def __call__(self, item: Prepared, probabilities: np.ndarray, explanation: Explanation) -> None:
        recipe, scan = self.model.recipe, item.scan
        self.verdicts[scan.name] = verdict = Verdict(recipe.classes, probabilities, explanation.members)
        sheet = Sheet(scan, item.warnings, item.image.facts if item.image else {}, model=self.model, verdict=verdict)
        if item.image is not None and not scan.is_picture:
            sheet.aligned = self.prepare.aligned(scan)
            if self.measures:
                sheet.measured = self.prepare.measure(scan) if self.pages else item.measured
                sheet.reference = self.reference
        shares = self._explain_image(sheet, item, explanation) if item.image and recipe.channel_names else {}
        shares = dict(reversed(shares.items())) | {"Numeric input": explanation.numeric_shares}
        for kind, values in shares.items():
            self.shares[kind][f"Predicted {verdict.likeliest}"].append(values)
        if not self.pages:
            return
        tables = self._share_tables({kind: {"Share": values} for kind, values in shares.items()})
        if any(tables.values()):
            text = f"Shares of the evidence for {verdict.likeliest}. {self._atlas_note()}"
            sheet.sections.append(Section("What carries the result", text, tables))
        if item.functional:
            sheet.sections.append(self._functional(item))
        self.latest, page = sheet.html(), self.folder.free_file(f"scan_reports/{safe_name(scan.name)}", ".html")
        write_text(page, self.latest)
        self.links[scan.name] = Link(scan.name, f"scan_reports/{page.name}")

    def _atlas_note(self) -> str:
        recipe = self.model.recipe
        return NO_ATLAS if recipe.layout.affine and recipe.channel_names and not self.prepare.atlas else ""

    def summary(self) -> Section:
        """Examples, and the mean shares over the scans that were explained."""
        means = {
            kind: {group: np.mean(v, axis=0) for group, v in sorted(by.items())} for kind, by in self.shares.items()
        }
        count = sum(map(len, self.shares["Numeric input"].values()))
        text = f"Grad-CAM for the predicted class; shares are means over {count} scans. {self._atlas_note()}"
        return Section("Explanations", text if count else "", self._share_tables(means), self.gallery)
