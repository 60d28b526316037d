"""The one choice of a visit's T1w, from what names and headers state, and else from the images themselves."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any


def _words(pattern: str) -> str:
    return rf"(?<![a-z])(?:{pattern})(?![a-z])"


SEQUENCE = r"mp2?[-_ ]?rage|mpr(?![a-z])|f?spgr|bravo|mdeft|t1w"
T1_NAME = re.compile(rf"{SEQUENCE}|tfl|tfe|(?<![a-z])(?:m|3d|ax|sag|cor|uni|[rw])?t1(?!\d)", re.I)
T2_NAME = re.compile(r"(?<![a-z])(?:3d|ax|sag|cor)?t2(?!\d)")
NOT_T1 = re.compile(
    r"flair|t2[w*]|t2.?star|locali[sz]er|scout|survey|calibrat|field.?map|b1.?(map|body|head)|[tr]1.?(map|rho)"
    r"|mask(?!ed)|aseg|aparc|wmparc|segm|jacobian|probab|angio|fmri|part-(real|imag)|(?<![a-z])inv.?[12]"
    r"|(?<![a-z])(s?m?w|r)?[cp][0-6](?=t1|sub|mpr|adni)|(?<![a-z])s?mw[cp][1-3]|"  # the tissue maps of SPM and CAT
    + r"t1.*[-_](gm|wm|csf) |"
    + _words(
        r"d[tw]i|diffusion|p?c?asl|bold|rest|s?b?oldref|sbref|swi|pdw|pet|fdg|av45|pib|phasediff"
        r"|phase(?![-_ ](enc|[aprl][-_>]))|(f|d|prob)?seg|labels?|lesions?|pve|atlas"
    )
)
PERHAPS_NOT_T1 = re.compile(_words("ct|pd|fa(?!\\d)|wm|gm|csf|ph|epi|tof|mip|adc"))  # these can be a person's initials
CONTRAST = re.compile(r"\+ ?c(?![a-z])|" + _words(r"gad[a-z]*|gd|ce|post(?!proc)[a-z]*|contrast|km|t1w?(c|ce|gd)"))
WITHOUT_CONTRAST = re.compile(
    _words(r"(pre|non?|wo|without|ohne)[-_ ]?(gad[a-z]*|gd|ce|contrast|km)|ce-(no|pre)[a-z]*")
)
TWO_D = re.compile(r"2d|" + _words("[tf]?se"))
REFORMAT = re.compile(r"(rage|spgr|bravo|tfe|mpr).*[_ ]mpr[_ ]+(cor|tra|ax|sag)|reformat|rfmt")
EXPERIMENTAL, UNWARPED, ACCELERATED = re.compile(_words("cs|hs|wave")), re.compile(_words("nd")), "accel|grappa|sense"
PART = re.compile(r"echo-\d|_e\d|unit1")
PROCESSED = re.compile(
    r"strip|masked|bias|warped|regist|normali[sz]|resampl|smooth|denois|deface|reorient|proc(essed)?\b|derivatives|"
    r"sourcedata|desc-|space-|" + _words(r"brain|bet|ss|n4|corr(ected)?|reg|mni|t88|norm|crop(ped)?|copy")
)
REPEAT = re.compile(r"repeat|rpt|redo|scaled.2|(?<=mpr)-r(?![a-z])")
FILLER = re.compile(rf"{REPEAT.pattern}|" + _words(r"run|scan|anat|nifti|sag(ittal)?|d|t|tw|msv|i|s"))
FREESURFER = ("001", "rawavg", "orig", "nu", "T1", "norm", "brainmask", "brain")  # from the least processed
NO_SCAN = re.compile(r"^fsaverage|\.long\.|[-_](base|template)$")  # FreeSurfer subjects that are averages
BIDS_FOLDER = re.compile(r"(anat|func|dwi|pet|fmap|perf|swi|CT)\d*")
OF_A_REPEAT = "a repeat, or another processing, of this visit's T1w"


def _names_another_kind(text: str) -> bool:
    """Beside a T1w sequence's name, t2 is a second time point."""
    return bool(NOT_T1.search(text) or (T2_NAME.search(text) and not re.search(SEQUENCE, text)))


@dataclass(frozen=True, eq=False)
class Candidate:
    """An image that might be a visit's T1w.

    Args:
        words: what its file, folders and series are called, without the person's id or the visit's name.
        header: what DICOM or a BIDS sidecar states, under BIDS's names; ``voxel`` is the longest side in millimetres.
        order: among repeats the lowest is taken; by default the numbers in ``words``.
        corrections: how many of the publisher's own corrections it has had, which count for it.
        accelerated: whether the study's standard T1w is the accelerated one; None where it has no standard.
        excluded: its source states that it is no T1w.
        insisted: the user chose it, whatever it is called.
        seen: whether the image itself passed as a T1w; None if nobody looked.
    """

    path: Path
    words: str
    header: Mapping[str, Any] = field(default_factory=dict)
    order: tuple[float, ...] = ()
    corrections: int = 0
    accelerated: bool | None = None
    excluded: bool = False
    insisted: bool = False
    seen: bool | None = None

    @cached_property
    def text(self) -> str:
        return f"{self.words} {self.header.get('SeriesDescription') or self.header.get('ProtocolName', '')}".lower()

    @property
    def image_type(self) -> set[str]:
        return set(self.header.get("ImageType", ()))

    @cached_property
    def freesurfer_folder(self) -> Path | None:
        """The mri folder of the FreeSurfer subject that it belongs to."""
        parent = self.path.parent
        folder = parent.parent if parent.name in ("orig", "transforms") else parent
        marks = (folder / f"{name}{ending}" for name in ("T1", "orig", "nu") for ending in (".mgz", ".nii.gz"))
        subject = folder.name == "mri" and any(map(Path.exists, marks))
        return folder if subject and (self.path.suffix == ".mgz" or self._freesurfer_name in FREESURFER) else None

    @property
    def _freesurfer_name(self) -> str:
        return re.sub(r"^00\d$", "001", self.path.name.removesuffix(".gz").rpartition(".")[0])

    @property
    def freesurfer_step(self) -> int | None:
        """Its place in FREESURFER, or past the end for any other of a FreeSurfer subject's files."""
        if self.freesurfer_folder is None:
            return None
        scanned = (
            not NO_SCAN.search(self.freesurfer_folder.parent.name)
            and not (self.freesurfer_folder.parent / "base-tps").exists()
        )
        return FREESURFER.index(name) if scanned and (name := self._freesurfer_name) in FREESURFER else len(FREESURFER)

    @cached_property
    def is_other(self) -> bool:
        """Whether its name or header states that it is no T1w. A folder's name does not overrule the file's."""
        if self.insisted or self.freesurfer_step is not None:
            return not self.insisted and self.freesurfer_step == len(FREESURFER)
        suffix = self.path.name.partition(".")[0].rpartition("_")[2]
        in_bids = self.path.name.startswith("sub-") and any(map(BIDS_FOLDER.fullmatch, self.path.parts[-3:-1]))
        own = self.text[self.words.rfind("/") + 1 :]
        return bool(
            self.excluded
            or (in_bids and not T1_NAME.search(suffix) and "-" not in suffix)
            or _names_another_kind(own if T1_NAME.search(own) else self.text)
            or PERHAPS_NOT_T1.fullmatch(own.strip())
            or self.header.get("Modality", "MR") != "MR"
            or self.image_type & {"P", "PHASE", "T1 MAP", "T1_MAP", "LOCALIZER"}
        )

    @cached_property
    def is_named(self) -> bool:
        return self.freesurfer_step is not None or bool(T1_NAME.search(self.text))

    @cached_property
    def has_contrast(self) -> bool:
        agent = str(self.header.get("ContrastBolusAgent") or self.header.get("ContrastBolusIngredient") or "no")
        return agent.lower() not in ("no", "none", "n/a") or bool(CONTRAST.search(WITHOUT_CONTRAST.sub("", self.text)))

    @cached_property
    def demerits(self) -> dict[str, float]:
        """Each reason to prefer another image, the weightiest first."""
        text, header = self.text, self.header
        timed = header.get("EchoTime", 1) < 0.02 and header.get("FlipAngle", 90) < 90
        derived = "DERIVED" in self.image_type and "UNI" not in self.image_type
        steps = len(PROCESSED.findall(text)) if self.freesurfer_step is None else 9 + self.freesurfer_step
        return {
            "the image is not a T1w": self.seen is False,
            "nothing says that it is a T1w": not (self.is_named or timed or self.seen),
            "its name suggests another kind of image": bool(PERHAPS_NOT_T1.search(text) or _names_another_kind(text)),
            "taken with a contrast agent": self.has_contrast,
            "a 2D series": header.get("MRAcquisitionType") == "2D" or bool(TWO_D.search(text)),
            "a reformat or another derived series": derived or bool(REFORMAT.search(text)),
            "its name does not say T1w": not self.is_named,
            "an experimental acceleration": bool(EXPERIMENTAL.search(text)),
            "not the standard series of its phase": self.accelerated not in (None, bool(re.search(ACCELERATED, text))),
            "not corrected for distortion": bool(UNWARPED.search(text)),
            "a processed copy, or not the dataset's own": steps,
            "with fewer of the publisher's corrections": -self.corrections,
            "one echo, or MP2RAGE's UNI, beside a plain T1w": bool(PART.search(text)),
            "coarser voxels": round(header.get("voxel", 0), 1),
        }

    @property
    def rank(self) -> tuple[float, ...]:
        return tuple(self.demerits.values())

    @property
    def kind(self) -> frozenset[str]:
        """What is left of its words without all that tells repeats apart. Two patients' images are never repeats."""
        labels = [*re.findall(r"(?:acq|rec)-[a-z\d]+", self.text), self.header.get("PatientID", "")]
        return frozenset(re.findall("[a-z]+", FILLER.sub(" ", re.sub("mp.rage", "mprage", self.text))) + labels)

    @property
    def place(self) -> tuple[Any, ...]:
        folders, _, name = self.words.rpartition("/")
        numbers = self.order or tuple(map(float, re.findall(r"\d+", f"{name} {folders}")))
        return bool(REPEAT.search(self.text)), numbers, self.path.name, self.path

    @property
    def evidence(self) -> str:
        if self.freesurfer_step is not None:
            return "the least processed T1w of a FreeSurfer subject"
        if self.is_named or self.seen:
            return "named as a T1w" if self.is_named else "the image itself is a T1w"
        return "the visit's only possible T1w" if self.rank[1] else "its echo time and flip angle are a T1w's"


@dataclass(frozen=True)
class Choice:
    """``best`` holds the images that rank first, the chosen one foremost; ``others`` the rest, with the reason."""

    best: list[Candidate]
    others: list[tuple[Candidate, str]]

    @property
    def is_tie(self) -> bool:
        return len(self.best) > 1 and len({candidate.kind for candidate in self.best}) > 1

    @property
    def is_unsure(self) -> bool:
        """Whether a look at the images could change it."""
        silent = [c for c in (*self.best, *(c for c, _ in self.others)) if not c.is_other and c.rank[1]]
        rivals = len(self.best) + sum(not c.is_other for c, _ in self.others) > 1
        return self.is_tie or (rivals and bool(silent) and any(self.best[0].rank[1:6]))


def choose(candidates: Sequence[Candidate]) -> Choice:
    """Rank one visit's images by what is stated about them. Nothing depends on the order in which they come."""
    pool = [candidate for candidate in candidates if not candidate.is_other]
    others = [(candidate, "not a T1w") for candidate in candidates if candidate.is_other]
    if len(pool) < 2:
        return Choice(pool, others)
    pool.sort(key=lambda candidate: (candidate.rank, candidate.place))
    first = pool[0]
    for candidate in (candidate for candidate in pool if candidate.rank != first.rank):
        others.append(
            (candidate, next(why for why, value in candidate.demerits.items() if value != first.demerits[why]))
        )
    return Choice([candidate for candidate in pool if candidate.rank == first.rank], others)


def choose_by_looking(candidates: Sequence[Candidate], is_t1w: Callable[[Path], bool]) -> Choice:
    """As ``choose``, after a look at each image that ties or whose name says nothing. If none passes, names decide."""
    stated = choose(candidates)
    doubtful = [c for c in candidates if not c.is_other and (c.rank[1] or (stated.is_tie and c in stated.best))]
    looked = {candidate: replace(candidate, seen=is_t1w(candidate.path)) for candidate in doubtful}
    if not any(candidate.seen for candidate in looked.values()):
        return stated
    return choose([looked.get(candidate, candidate) for candidate in candidates])
