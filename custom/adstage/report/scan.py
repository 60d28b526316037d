"""One scan's Grad-CAM file and its page."""

import io
from collections import defaultdict
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from nibabel.affines import apply_affine
from PIL import Image

from adstage.data.prepared import Prepared
from adstage.explain.gradcam import Explanation
from adstage.files import replacing, safe_name, write_bytes
from adstage.ledger import Ledger
from adstage.model.inputs import PrepareScan
from adstage.model.store import Model
from adstage.preprocess.atlas import HOW_TO_GET, REGIONS, region_shares
from adstage.preprocess.geometry import Volume
from adstage.preprocess.reading import read_picture
from adstage.report import brains, charts
from adstage.report.page import Link, Picture, Rows, Section, with_interval, write_page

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
NO_ATLAS = f"Regions are not named because the AAL atlas is not at hand: {HOW_TO_GET}."


def write_nifti(path: Path, voxels: np.ndarray, affine: np.ndarray, *, space: str = "aligned") -> None:
    image = nib.Nifti1Image(voxels, affine)
    image.set_sform(affine, space)
    image.header.set_xyzt_units("mm")
    with replacing(path) as partial:
        image.to_filename(partial)


def accuracy_sentence(model: Model) -> str:
    if not (figures := model.performance):
        return "This model's accuracy is in the report of its run."
    return (
        f"This model's accuracy was {with_interval(figures['accuracy'])} and its AUC {with_interval(figures['auc'])} "
        f"{figures['basis']}; the brackets are 95% intervals."
    )


def quality_rows(figures: dict[str, float]) -> Rows:
    return [{title: f"{figures[name]:.2f}" for name, title in QUALITY.items() if name in figures}] if figures else []


def _largest(kind: str, names: list[str] | tuple[str, ...], shares: dict[str, np.ndarray]) -> Rows:
    """The ten names with the largest share in any column, if there is more than one name."""
    if len(names) < 2 or not shares:
        return []
    top = np.max(list(shares.values()), axis=0)
    order = [index for index in np.argsort(-top)[:10] if top[index] >= 0.0005]
    return [{kind: names[i], **{column: f"{values[i]:.1%}" for column, values in shares.items()}} for i in order]


class ScanReports:
    """The Grad-CAM handler's writer: gradcam/SCAN and scan_reports/SCAN.html, and a summary over the group."""

    def __init__(self, folder: Ledger, model: Model, prepare: PrepareScan, pages: bool = True) -> None:
        self.folder, self.model, self.prepare, self.pages = folder, model, prepare, pages
        self.links: dict[str, Link] = {}
        self.gallery: list[Picture] = []
        self.latest: list[Section] = []
        self.shares: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))

    def _share_tables(self, shares: dict[str, dict[str, np.ndarray]]) -> dict[str, Rows]:
        recipe = self.model.recipe
        names = {"AAL region": REGIONS, "Image channel": recipe.channel_names, "Numeric input": recipe.numeric_names}
        return {f"Share by {kind}": _largest(kind, names[kind], columns) for kind, columns in shares.items()}  # type: ignore[arg-type]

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

    def _volume(self, item: Prepared, heat: Volume, name: str) -> tuple[list[Section], Image.Image]:
        assert item.image is not None
        aligned = self.prepare.aligned(item.scan)
        native = heat.on(aligned.field).data.numpy()
        write_nifti(self.folder.free_file(f"gradcam/{name}", ".nii.gz"), native, np.array(aligned.facts["affine"]))
        strongest = np.unravel_index(int(heat.data.argmax()), heat.grid.shape)
        brain, peak = aligned.brain, apply_affine(heat.affine, strongest).tolist()
        text = "Colour marks what raised the predicted class, from purple (little) to yellow (most). "
        text += f"The model reads {self.model.recipe.layout}. The person's right is on the left."
        pictures = [
            brains.as_picture(brains.three_planes(brain, peak, heat=heat), "Planes through the map's peak."),
            brains.as_picture(
                brains.hippocampi(brain, aligned.field, heat), "The hippocampi, without and with the map."
            ),
        ]
        fit = brains.three_planes(brain, brains.nearest_seen(aligned.field, (8, -24, 8)))
        source = aligned.facts["source"] and f"Read from {aligned.facts['source']}."
        checked = "Given in template space." if item.scan.space == "mni" else source
        quality = Section("Quality control", checked, {"": quality_rows(item.image.facts["quality"])})
        quality.pictures.append(brains.as_picture(fit, "The aligned brain, with the template's outline in green."))
        return [Section("Grad-CAM", text, pictures=pictures), quality], brains.plane(
            brain, 1, peak, heat=heat, pixel=0.5
        )

    def _functional(self, item: Prepared) -> Section:
        assert item.functional is not None
        facts, displacement = item.functional.facts, item.functional["displacement"]
        measures = [{name: f"{facts['measures'][name]:.3f}" for name in self.model.recipe.graph_names[:6]}]
        pictures = [charts.connectivity_matrix(item.functional["matrix"])]
        if len(displacement):
            pictures.append(charts.motion(displacement, self.model.recipe.bold["max_displacement"]))
        tables = {"Graph measures": measures, "Quality": quality_rows(facts["quality"])}
        return Section("Functional connectivity", tables=tables, pictures=pictures)

    def __call__(self, item: Prepared, probabilities: np.ndarray, explanation: Explanation) -> None:
        recipe, scan, name = self.model.recipe, item.scan, safe_name(item.scan.name)
        predicted = recipe.classes[int(probabilities.argmax())]
        lead = f"Most likely {predicted}, with probability {probabilities.max():.2f}."
        shares = {"Numeric input": explanation.numeric_shares}
        sections: list[Section] = []
        if item.image is not None:
            if len(explanation.channel_shares) == len(recipe.channel_names):  # a transform may have made others
                shares["Image channel"] = explanation.channel_shares
            if scan.is_picture:
                sections, glance = self._pictures(item, explanation.maps, name)
            else:
                heat = recipe.layout.paste(explanation.maps)
                sections, glance = self._volume(item, heat, name)
                if self.prepare.atlas:
                    shares["AAL region"] = region_shares(heat, self.prepare.atlas)
            if len(self.gallery) < GALLERY:
                known = f"; labelled {scan.label}" if scan.label else ""
                caption = f"{scan.name}: {predicted} ({probabilities.max():.2f}){known}"
                self.gallery.append(brains.as_picture(glance, caption))
        for kind, values in shares.items():
            self.shares[kind][f"Predicted {predicted}"].append(values)
        if not self.pages:
            return
        rows = [{"Class": c, "Probability": f"{p:.3f}"} for c, p in zip(recipe.classes, probabilities, strict=True)]
        scores = [{name: scan.cells.get(name) or "missing" for name in recipe.scores}] if recipe.scores else []
        text = f"{accuracy_sentence(self.model)} Probabilities take the classes to be equally common beforehand."
        sections.insert(0, Section("Result", text, {"": rows, "Scores given": scores}))
        tables = self._share_tables({kind: {"Share": values} for kind, values in reversed(shares.items())})
        sections.insert(2, Section("What carries the result", self._atlas_note(), tables))
        self.latest = sections + ([self._functional(item)] if item.functional else [])
        page = self.folder.free_file(f"scan_reports/{name}", ".html")
        write_page(page, scan.name, lead, self.latest, item.warnings, simulated=recipe.simulated)
        self.links[scan.name] = Link(scan.name, f"scan_reports/{page.name}")

    def _atlas_note(self) -> str:
        return NO_ATLAS if self.model.recipe.layout.affine and not self.prepare.atlas else ""

    def summary(self) -> Section:
        """Examples, and the mean shares over the scans that were explained."""
        means = {
            kind: {group: np.mean(v, axis=0) for group, v in sorted(by.items())} for kind, by in self.shares.items()
        }
        count = sum(map(len, self.shares["Numeric input"].values()))
        text = f"Grad-CAM for the predicted class; shares are means over {count} scans. {self._atlas_note()}"
        return Section("Explanations", text if count else "", self._share_tables(means), self.gallery)
