"""The studies folder as MONAI Label's datastore: nested scans, the cohort table, and labels that are stages."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from monailabel.datastore.local import DataModel, ImageLabelModel, LocalDatastore

from adstage.anatomy.segmenter import NUMBERS
from adstage.cohort.cohort import find_scans
from adstage.cohort.discovery import find_images
from adstage.cohort.scans import PICTURES, VOLUMES, Scan, is_picture, stem, unique_names
from adstage.errors import InputError, ScanError, one_line
from adstage.files import safe_name
from adstage.ledger import Ledger
from adstage.notes import say
from adstage.preprocess.cache import content_hash, parts_of
from adstage.preprocess.reading import read_picture, read_volume

OWN_FOLDERS = ("labels", "candidates")
SEGMENTS = {name: number for number, name in enumerate(NUMBERS, 1)}  # 3D Slicer matches names to values by position
NESTED = "/"  # starts the stored "ending" of a scan in a subfolder, which is then its path from the studies folder


def check_inside(path: Path, *folders: Path) -> None:
    """Refuse a scan any part of which, through a link or a detached header, lies outside these folders."""
    for part in (path, *parts_of(path)):
        if not any(part.resolve().is_relative_to(folder) for folder in folders):
            raise InputError(f"{path.name} lies outside the studies folder, so it is not read.")


def _plain_name(kind: str, name: str) -> None:
    if safe_name(name) != name:
        raise InputError(f"The {kind} {name!r} cannot be a file's name.")


class Studies(LocalDatastore):
    def __init__(self, folder: Path, classes: Sequence[str], space: str, uploads: Path) -> None:
        self.folder, self.classes, self.space, self.uploads = folder, list(classes), space, uploads
        super().__init__(str(folder), extensions=[f"*{ending}" for ending in sorted(VOLUMES + PICTURES, key=len)])

    def described(self) -> dict[Path, Scan]:
        """The rows of cohort.csv by their image, if there is one."""
        if not (table := self.folder / "cohort.csv").is_file():
            return {}
        check_inside(table, self.folder)
        return {image: scan for scan in find_scans(table, space=self.space).scans for image in scan.images}

    def _filename(self, id: str, ext: str) -> str:
        return ext.removeprefix(NESTED) if ext.startswith(NESTED) else id + ext

    def _file_of(self, image_id: str) -> Path:
        return self.folder / self._filename(image_id, self._datastore.objects[image_id].image.ext)

    def _new_images(self) -> list[tuple[str, Path]]:
        """The scans that the datastore does not hold yet, each with a name."""
        known = set(map(self._file_of, self._datastore.objects))
        found = [
            p
            for p in find_images(self.folder)
            if p != self.folder and p.relative_to(self.folder).parts[0] not in OWN_FOLDERS
        ]
        return [
            (safe_name(name), path) for name, path in zip(unique_names(found), found, strict=True) if path not in known
        ]

    def _moved_to(self, image_id: str) -> Path | None:
        """The one new scan that has the content which was labelled; for a label of format 1, which has its name."""
        content, name = self._datastore.objects[image_id].image.info.get("content"), self._file_of(image_id).name
        new = (path for _, path in self._new_images() if path.exists())
        same = [path for path in new if (content_hash([path]) == content if content else path.name == name)]
        return same[0] if len(same) == 1 else None

    def _remove_non_existing(self) -> int:
        """A labelled scan that was moved or renamed keeps its id, and so its label. One that is gone is reported."""
        self._init_from_datastore_file()
        for image_id, entry in self._datastore.objects.items():
            if not entry.labels or self._file_of(image_id).exists():
                continue
            if path := self._moved_to(image_id):
                entry.image.ext = NESTED + path.relative_to(self.folder).as_posix()
                self._update_datastore_file()
            else:
                stage = self.get_label_info(image_id, "final").get("stage", "no stage")
                say(f"The labelled scan {image_id} ({stage}) is no longer in the studies; its label is not used.")
        return super()._remove_non_existing()

    def _add_non_existing_images(self) -> int:
        self._init_from_datastore_file()
        objects, new = self._datastore.objects, self._new_images()
        for name, path in new:
            place = path.relative_to(self.folder).as_posix()
            entry = DataModel(info={"name": path.name}, ext=NESTED + place)
            objects[safe_name(place) if name in objects else name] = ImageLabelModel(image=entry)
        return len(new)

    def path_of(self, image_id: str) -> Path:
        """The file of an id, of an upload, or of a path inside the studies folder."""
        if image_id not in self._datastore.objects:
            self.refresh()
        if entry := self._datastore.objects.get(image_id):
            path = self.folder / self._filename(image_id, entry.image.ext)
        elif not (path := Path(image_id)).is_absolute():
            raise InputError(f"There is no image {image_id!r} in the studies folder.")
        check_inside(path, self.folder, self.uploads)
        return path

    def get_image_uri(self, image_id: str) -> str:
        return str(self.path_of(image_id))

    def scan(self, image_id: str, described: dict[Path, Scan]) -> Scan:
        """An image with its row of cohort.csv, and with its submitted stage as the label."""
        path = self.path_of(image_id)
        name = image_id if image_id in self._datastore.objects else stem(path)
        scan = described.get(path) or Scan(name, name, space=self.space)
        for other in filter(None, (scan.bold, scan.confounds, scan.timeseries)):
            check_inside(other, self.folder)
        stage = self.get_label_info(image_id, "final").get("stage")
        return replace(scan, name=name, images=(path,), label=stage or scan.label)

    def readable(self, image_ids: Sequence[str]) -> list[Scan]:
        """The scans of those images that lie wholly inside the folder."""
        described, scans = self.described(), []
        for image_id in image_ids:
            with suppress(InputError):
                scans.append(self.scan(image_id, described))
        return scans

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        path = Path(image_filename)
        _plain_name("image id", image_id)
        self.refresh()
        taken = os.path.lexists(self.folder / self._filename(image_id, self._to_id(path.name)[1]))
        if taken or image_id in self._datastore.objects:
            raise InputError(f"There is already an image {image_id!r}, and scans are never overwritten.")
        check_inside(path, self.uploads)
        try:
            read_picture(path) if is_picture(path) else read_volume(path)
        except ScanError as error:
            raise InputError(f"The upload was not stored: {one_line(error)}.") from error
        return super().add_image(image_id, image_filename, image_info)

    def remove_image(self, image_id: str) -> None:
        raise InputError("The server does not delete scans. Remove the file from the studies folder instead.")

    def _stated(self, path: Path, info: dict[str, Any]) -> list[object]:
        """The stage that a label names, or the names of its segments that are not empty."""
        if stated := info.get("label") or info.get("stage"):
            return [stated]
        if path.suffix == ".json":
            content = json.loads(path.read_text(errors="replace"))
            return [content.get("label") if isinstance(content, dict) else content]
        check_inside(path, self.uploads)
        painted = [int(value) for value in np.unique(read_volume(path).voxels) if value]
        named = {segment.get("idx"): segment.get("name") for segment in info.get("label_info", [])}
        is_anatomy = len(painted) > len(self.classes)
        named = named or dict(enumerate(SEGMENTS if is_anatomy else self.classes, 1))
        return [named.get(value, value) for value in painted]

    def _stage(self, stated: list[object]) -> str:
        if len(stated) != 1:
            raise InputError(f"The label has {len(stated)} segments. Keep only the one named after the stage.")
        if not (stage := {name.lower(): name for name in self.classes}.get(str(stated[0]).lower())):
            raise InputError(f"The label is {stated[0]!r}, but the stages are {', '.join(self.classes)}.")
        return stage

    def _reserve_label(self, image_id: str, tag: str, ending: str) -> None:
        """Only a label that was submitted to the server, which a stored stage also shows, is replaced or deleted."""
        ledger, name = Ledger(self.folder, "label"), f"labels/{tag}/{image_id}{ending}"
        info = self.get_label_info(image_id, tag)
        if ledger.is_foreign(name) and not ("stage" in info and info.get("name") == image_id + ending):
            raise InputError(f"{name} was not submitted to this server, so it is kept. Move it out of the way first.")
        ledger.record(name)

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        """A final label must give one stage: by name, or as the only segment that is not empty.

        The anatomy's segments do not count. If they are all that there is, they are kept under the tag ``anatomy``.
        """
        self.path_of(image_id)
        if image_id not in self._datastore.objects:
            raise InputError(f"There is no image {image_id!r} in the studies folder.")
        _plain_name("tag", label_tag)
        if label_tag == "final":
            stated = self._stated(Path(label_filename), label_info)
            stages = [name for name in stated if str(name) not in SEGMENTS]
            if stated and not stages:
                label_tag = "anatomy"
            else:
                label_info = label_info | {"stage": self._stage(stages)}
        self._reserve_label(image_id, label_tag, self._to_id(Path(label_filename).name)[1])
        self._datastore.objects[image_id].image.info["content"] = content_hash([self.path_of(image_id)])
        return super().save_label(image_id, label_filename, label_tag, label_info)

    def remove_label(self, label_id: str, label_tag: str) -> None:
        if stored := self._datastore.label(label_id, label_tag):
            self._reserve_label(label_id, label_tag, stored.ext)
        super().remove_label(label_id, label_tag)
