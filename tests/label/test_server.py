import json
import shutil
import socket
import subprocess
import sys
import time

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import requests
from monailabel.client.client import MONAILabelClient, MONAILabelClientException
from nilearn.datasets import MNI152_FILE_PATH

from adstage.anatomy.segmenter import NUMBERS
from adstage.errors import InputError
from adstage.label.studies import Studies
from adstage.preprocess.reading import read_volume
from support import adstage, probabilities, save, volumes


def until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


@pytest.fixture(scope="module")
def studies(cohort, tmp_path_factory):
    """People whom the served model has not seen, and a link that leads out of the folder."""
    from adstage.study.simulate import simulate_cohort

    table = simulate_cohort(tmp_path_factory.mktemp("studies"), people=12, seed=5, spacing=4)
    table.write_text(table.read_text().replace("\nsim-", "\nnew-"))
    (table.parent / "link.nii.gz").symlink_to(cohort.parent / "t1" / "sim-001.nii.gz")
    return table.parent


@pytest.fixture(scope="module")
def url(studies, gscanet_run):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = ["label", "--studies", studies, "--run", gscanet_run, "--port", port]
    with subprocess.Popen(
        [sys.executable, "-m", "adstage", *map(str, words)], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert any(line.startswith("Serving") for line in server.stdout)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()
            server.wait(30)


@pytest.fixture
def client(url, tmp_path):
    return MONAILabelClient(url, tmpdir=str(tmp_path))


@pytest.fixture(scope="module")
def expected(studies, gscanet_run, tmp_path_factory):
    adstage(
        "predict",
        studies / "cohort.csv",
        "--run",
        gscanet_run,
        "--explain",
        0,
        "--out",
        out := tmp_path_factory.mktemp("p"),
    )
    return probabilities(out)


def test_both_tasks_give_the_probabilities_of_predict(client, studies, expected):
    assert {name: task["type"] for name, task in client.info()["models"].items()} == {
        "stage": "classification",
        "stage_map": "segmentation",
        "anatomy": "segmentation",
    }
    assert "sim-002" in client.datastore()["objects"]
    result = json.loads(client.infer("stage", "sim-002", {})[1])
    np.testing.assert_allclose(list(result["probabilities"].values()), expected.loc["sim-002"], atol=1e-6)
    scan = nib.load(studies / "t1" / "sim-002.nii.gz")
    for ending in (".nii.gz", ".nrrd"):
        path, mapped = client.infer("stage_map", "sim-002", {"result_extension": ending})
        segment = read_volume(type(studies)(path))
        assert mapped["probabilities"] == result["probabilities"]
        assert np.unique(segment.voxels).tolist() == [0, expected.loc["sim-002"].argmax() + 1]
        np.testing.assert_allclose(segment.affine, scan.affine, atol=1e-4)


def test_the_anatomy_is_served_as_measure_writes_it_and_a_correction_is_kept_apart(client, studies, tmp_path):
    scan = shutil.copy(MNI152_FILE_PATH, tmp_path / "template.nii.gz")
    client.upload_image(str(scan), "template")
    try:
        path, result = client.infer("anatomy", "template", {"result_extension": ".nrrd"})
        adstage("measure", studies / "template.nii.gz", "--out", tmp_path / "out")
        written = nib.load(tmp_path / "out" / "segmentations" / "template.nii.gz")
        served = read_volume(type(studies)(path))
        np.testing.assert_allclose(served.affine, written.affine, atol=1e-4)
        assert list(result["label_names"].values()) == list(range(1, 9))
        for name, value in result["label_names"].items():
            assert np.array_equal(served.voxels == value, np.asarray(written.dataobj) == NUMBERS[name])
            assert result["volumes_mm3"][name] == volumes(tmp_path / "out")[f"{name}_mm3"].item()
        segments = [{"name": name, "idx": value} for name, value in result["label_names"].items()]
        client.save_label("template", path, params={"label_info": segments})
        assert list(client.datastore()["objects"]["template"]["labels"]) == ["anatomy"]
    finally:
        (studies / "template.nii.gz").unlink()
    with pytest.raises(MONAILabelClientException, match="cannot be measured: its slices are 4"):
        client.infer("anatomy", "sim-002", {})


def test_the_most_uncertain_scan_is_next_until_it_is_labelled(client, expected, tmp_path):
    first, second, third = (expected * np.log(expected)).sum(axis=1).sort_values().index[:3]
    assert client.next_sample("uncertainty", {})["id"] == first
    (tmp_path / "label.json").write_text('{"label": "ad"}')
    client.save_label(first, str(tmp_path / "label.json"))
    assert client.next_sample("uncertainty", {})["id"] == second
    client.save_label(second, str(save(tmp_path / "segment.nii.gz", np.eye(4, dtype="u1")[None] * 2)))
    stored = client.datastore()["objects"]
    assert [stored[name]["labels"]["final"]["info"]["stage"] for name in (first, second)] == ["AD", "MCI"]
    with pytest.raises(MONAILabelClientException, match="2 segments"):
        client.save_label(third, str(save(tmp_path / "two.nii.gz", np.arange(3, dtype="u1").reshape(1, 1, 3))))


def test_bad_requests_get_a_reason_and_the_server_stays_up(client, url, cohort, studies, tmp_path):
    (tmp_path / "bad.nii.gz").write_bytes(b"not a scan")
    for image, upload, reason in [
        ("nobody", None, "no image .*nobody"),
        ("", str(tmp_path / "bad.nii.gz"), "damaged"),
        (str(cohort.parent / "t1" / "sim-001.nii.gz"), None, "outside the studies folder"),
        ("link", None, "outside the studies folder"),
    ]:
        with pytest.raises(MONAILabelClientException, match=reason):
            client.infer("stage", image, {}, file=upload)
    good = shutil.copy(studies / "t1" / "sim-001.nii.gz", tmp_path)
    for upload, name, reason in [
        (tmp_path / "bad.nii.gz", "bad", "damaged"),
        (good, "../up", "cannot be a file"),
        (good, "sim-002", "already"),
    ]:
        with pytest.raises(MONAILabelClientException, match=reason):
            client.upload_image(str(upload), name)
    assert client.upload_image(good, "fresh")["image"] == "fresh"
    assert requests.get(f"{url}/info/", headers={"Origin": "http://example.org"}, timeout=9).status_code == 403
    assert requests.get(f"{url}/logs/", timeout=9).status_code == 404
    assert requests.post(f"{url}/train/stage", json={"bundle_path": str(tmp_path)}, timeout=9).status_code == 400
    assert client.info()["name"] == "adstage"


def test_fine_tuning_writes_a_candidate_and_can_be_stopped(client, studies, gscanet_run):
    served = (gscanet_run / "models" / "model.pt").read_bytes()
    client.train_start("stage", {"max_epochs": 1})
    status = until(lambda: (found := client.train_status())["status"] in ("DONE", "ERROR") and found)
    assert status["status"] == "DONE", status["details"]
    split = pd.read_csv(studies / "candidates" / "001" / "split.csv")
    assert set(split["split"]) == {"train", "val", "test"}
    assert split["subject"].str.startswith("new-").all()
    assert (studies / "candidates" / "001" / "models" / "model.pt").read_bytes() != served
    assert (gscanet_run / "models" / "model.pt").read_bytes() == served
    client.train_start("stage", {"max_epochs": 500})
    until(lambda: client.train_status()["status"] == "RUNNING")
    assert client.train_stop()["status"] == "STOPPED"


def test_no_upload_or_label_replaces_a_users_file(cohort, tmp_path):
    scan, other = (cohort.parent / "t1" / f"sim-00{number}.nii.gz" for number in (1, 2))
    folder, uploads = tmp_path / "studies", tmp_path / "uploads"
    for place in ("T1.nii.gz", "b/T1.nii.gz", "c.nii.gz", "labels/final/c.nii.gz"):
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(scan, folder / place)
    upload = str(save(uploads / "segment.nii.gz", np.eye(4, dtype="u1")[None]))
    studies = Studies(folder, ["CN", "AD"], "mni", uploads)
    with pytest.raises(InputError, match="never overwritten"):
        studies.add_image("T1", shutil.copy(other, uploads), {})
    with pytest.raises(InputError, match="is kept"):
        studies.save_label("c", upload, "final", {})
    with pytest.raises(InputError, match="is kept"):
        studies.remove_label("c", "final")
    assert {path.read_bytes() for path in folder.rglob("*.nii.gz")} == {scan.read_bytes()}
    for stage in ("CN", "AD"):
        studies.save_label("b_T1", upload, "final", {"label": stage})
    assert studies.scan("b_T1", {}).label == "AD"


def test_an_upload_passes_the_gate(client, studies, tmp_path):
    scan = nib.load(studies / "t1" / "sim-001.nii.gz")
    mask = save(tmp_path / "mask.nii.gz", (scan.get_fdata() > 0).astype("u1"), scan.affine)
    with pytest.raises(MONAILabelClientException, match="mask or a label map"):
        client.infer("stage", "", {}, file=str(mask))


def test_a_moved_scan_keeps_its_label_and_another_of_its_name_does_not_get_it(cohort, tmp_path, capsys):
    folder, (first, second, third) = tmp_path / "studies", sorted((cohort.parent / "t1").iterdir())[:3]
    (folder / "done").mkdir(parents=True)
    shutil.copy(first, folder / "a.nii.gz"), shutil.copy(second, folder / "b.nii.gz")
    (label := tmp_path / "label.json").write_text('{"label": "AD"}')
    studies = Studies(folder, ["CN", "AD"], "mni", tmp_path)
    for name in "ab":
        studies.save_label(name, str(label), "final", {})
    (folder / "a.nii.gz").rename(folder / "done" / "renamed.nii.gz")
    (folder / "b.nii.gz").unlink()
    shutil.copy(third, folder / "done" / "b.nii.gz")
    studies.refresh()
    for store in (studies, Studies(folder, ["CN", "AD"], "mni", tmp_path)):
        labels = {scan.images[0].name: scan.label for scan in store.readable(store.list_images())}
        assert labels == {"renamed.nii.gz": "AD", "b.nii.gz": ""}
    assert "labelled scan b (AD) is no longer" in capsys.readouterr().out
