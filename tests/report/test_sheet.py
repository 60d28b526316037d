import base64
import hashlib
import io

import numpy as np
import pytest
import torch
from bs4 import BeautifulSoup
from PIL import Image

from adstage.cohort.scans import Scan
from adstage.model.store import open_model
from adstage.preprocess.geometry import Grid, Volume
from adstage.preprocess.t1 import Aligned
from adstage.preprocess.template import GRID, template
from adstage.report.sheet import Sheet
from adstage.report.verdicts import Verdict


@pytest.mark.parametrize(
    ("chances", "members", "word"),
    [
        ([0.4, 0.6], None, "inconclusive"),
        ([0.3, 0.7], [[0.3, 0.7]] * 4 + [[0.6, 0.4]], "b"),
        ([0.3, 0.7], [[0.1, 0.9]] * 3 + [[0.6, 0.4]] * 2, "inconclusive"),
        ([0.55, 0.25, 0.2], None, "a"),
        ([0.55, 0.4, 0.05], None, "inconclusive"),
    ],
)
def test_a_close_or_disputed_result_is_inconclusive(chances, members, word):
    assert Verdict("abc"[: len(chances)], np.array(chances), members and np.array(members)).word == word


@pytest.mark.parametrize(("chances", "warm_on_the_right"), [([0.1, 0.9], True), ([0.9, 0.1], False)])
def test_warm_colours_are_evidence_for_impairment_on_the_side_that_is_marked(chances, warm_on_the_right):
    region = Grid.around((0, -24, -13), (2, 2, 2), (40, 20, 20))
    evidence = torch.zeros(region.shape)
    evidence[25:], evidence[:15] = 1, -1  # on the person's right, it is for the likeliest class
    facts = {"affine": GRID.affine.tolist(), "shape": GRID.shape, "transform": np.eye(4).tolist()}
    model = open_model()
    sheet = Sheet(Scan("<b>x", "x"), aligned=Aligned(template(), facts), model=model)
    sheet.verdict, sheet.evidence = Verdict(model.recipe.classes, np.array(chances)), Volume(evidence, region.affine)
    page = BeautifulSoup(sheet.html(), "html.parser")

    assert page.h1.text == "<b>x"
    assert "“impaired” means a Clinical Dementia Rating of 0.5 or more" in page.text
    assert [mark.text for mark in page.select_one(".stack").select("b")] == ["R", "L"]
    _, top, width, height = map(int, page.select_one(".stack svg")["viewbox"].split())
    stack = Image.open(io.BytesIO(base64.b64decode(page.find(id="Coronal-map")["href"].partition(",")[2])))
    red, _, blue, opacity = np.array(stack.convert("RGBA"), int)[top : top + height].T
    assert opacity.any()
    assert ((red - blue)[: width // 2].sum() > 0) == warm_on_the_right
    assert ((red - blue)[width // 2 :].sum() > 0) != warm_on_the_right

    policy = page.find("meta", {"http-equiv": True})["content"]
    assert base64.b64encode(hashlib.sha256(page.script.string.encode()).digest()).decode() in policy
    assert all(tag.get("src", tag.get("href")).startswith(("data:", "#")) for tag in page.select("[src], [href]"))
