from dataclasses import replace

import numpy as np
import pytest
import torch

from adstage.data.augment import Augment
from adstage.data.views import Views
from support import views_of


def test_a_light_scan_gives_that_share_of_its_views():
    items = [
        replace(item, weight=0.1) if n % 2 else item
        for n, item in enumerate(views_of(np.zeros((1000, 2, 1, 4, 4))).items)
    ]
    full, light = Views(items, classes="ab", shape=(1, 4, 4)).class_counts
    assert (full, light) == (1000, pytest.approx(100, abs=25))


def test_a_crop_is_a_box_of_each_view_and_spares_a_thin_axis():
    torch.manual_seed(0)
    place = torch.stack(torch.meshgrid(*map(torch.arange, (40, 10, 30)), indexing="ij")).float()
    cropped = Augment(crop=0.4)(place.expand(200, *place.shape), t1=False)
    assert cropped.shape == (200, 3, 24, 10, 18)
    assert torch.equal(cropped - cropped[:, :, :1, :1, :1], place[:, :24, :, :18].expand_as(cropped))
    assert cropped.amax((0, 2, 3, 4)).tolist() == [39, 9, 29]


def test_blur_and_noise_change_only_the_t1w_channel_and_stay_within_their_strength():
    torch.manual_seed(0)
    flat, rough = torch.ones(200, 2, 24, 24), torch.rand(200, 2, 24, 24)
    noisy, blurred = Augment(noise=0.06)(flat.clone(), t1=True), Augment(blur=1.0)(rough.clone(), t1=True)
    assert torch.equal(noisy[:, 1], flat[:, 1])
    assert torch.equal(blurred[:, 1], rough[:, 1])
    assert noisy[:, 0].std((1, 2)).aminmax() == (pytest.approx(0, abs=0.005), pytest.approx(0.06, abs=0.006))
    kept = blurred[:, 0].std((1, 2)) / rough[:, 0].std((1, 2))
    assert kept.aminmax() == (pytest.approx(0.29, abs=0.06), pytest.approx(1, abs=0.03))
