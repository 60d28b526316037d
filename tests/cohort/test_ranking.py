from pathlib import Path

import pytest

from adstage.cohort.ranking import Candidate, choose


def ranked(*names, **options):
    return choose([Candidate(Path(f"{name}.nii"), name, **options) for name in names])


@pytest.mark.parametrize(
    "name",
    [
        *("t1", "T1w", "3DT1", "MP-RAGE", "t1_mprage_sag_ipat2_1p0iso", "Sag IR-FSPGR", "mpr-1_anon", "t1_mpr_sag"),
        *("sT1W_3D_TFE", "t1_mp2rage_sag_UNI_Images", "T1_pre_gad", "ce-none_T1w", "t88_masked_gfc_mpr", "t1_fl3d_fa9"),
        *("mprage_t2", "pet_study/t1", "Accelerated Sagittal MPRAGE (MSV21)", "Ax T1 BRAVO"),
    ],
)
def test_a_t1w_is_known_by_its_many_names(name):
    (candidate,) = ranked(name).best
    assert candidate.is_named
    assert not candidate.has_contrast


@pytest.mark.parametrize(
    "name",
    [
        *(
            "flair",
            "3D_FLAIR",
            "t2",
            "T2w",
            "t2_tse_tra",
            "AxT2",
            "T2star",
            "brain_mask",
            "T1_mask",
            "t1_seg",
            "dwi",
            "DTI_64",
        ),
        *(
            "t1_mp2rage_INV2",
            "inv-1_MP2RAGE",
            "T1map",
            "part-phase_T1w",
            "localizer",
            "AAHead_Scout",
            "FDG",
            "aparc+aseg",
        ),
        *(
            "c1t1",
            "mwp1T1",
            "T1_pve_1",
            "FLAIR/scan",
            "B1-Calibration Body",
            "rsfMRI",
            "Field Mapping",
            "space-T1w_dseg",
        ),
    ],
)
def test_other_images_are_known_too(name):
    assert ranked(name).best == []


@pytest.mark.parametrize(
    ("better", "worse", "reason"),
    [
        ("t1", "t1_post_gd", "contrast"),
        ("t1_se", "T1+C", "contrast"),
        ("t1", "t1ce", "contrast"),
        ("mprage", "t1_fl2d_sag", "2D"),
        ("t1_mprage", "t1_mprage_MPR_cor", "reformat"),
        ("mprage", "CS_mprage", "experimental"),
        ("mprage", "mprage_ND", "distortion"),
        ("t1", "t1_brain", "processed"),
        ("t1", "derivatives/t1", "processed"),
        ("t1", "masks/t1", "another kind"),
        ("t1", "image", "nothing says"),
        ("T1w", "UNIT1", "plain T1w"),
    ],
)
def test_the_plain_t1w_wins_in_either_order(better, worse, reason):
    for choice in (ranked(better, worse), ranked(worse, better)):
        ((loser, why),) = choice.others
        assert ([c.words for c in choice.best], loser.words) == ([better], worse)
        assert reason in why


@pytest.mark.parametrize(("accelerated", "best"), [(False, "MPRAGE"), (True, "MPRAGE GRAPPA2")])
def test_a_studys_standard_series_wins(accelerated, best):
    assert [c.words for c in ranked("MPRAGE", "MPRAGE GRAPPA2", accelerated=accelerated).best] == [best]


def test_repeats_go_by_their_number_and_different_kinds_tie():
    repeats = ranked("run-10_T1w", "run-2_T1w", "run-1_repeat_T1w")
    assert (repeats.best[0].words, repeats.is_tie) == ("run-2_T1w", False)
    assert ranked("t1_mprage", "t1_spgr").is_tie
    assert ranked("acq-3T_T1w", "acq-7T_T1w").is_tie
    assert ranked("a/t1", "b/t1").is_tie
