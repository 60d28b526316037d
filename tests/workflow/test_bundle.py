import json
import re
import subprocess

import numpy as np
import pandas as pd
import pytest
from monai.bundle import ConfigWorkflow, verify_metadata, verify_net_in_out
from nilearn.datasets.struct import MNI152_FILE_PATH

from adstage.cohort.cohort import read_cohort_table
from adstage.model.store import open_model
from adstage.study.export import metadata_of
from support import ROOT, adstage, metrics, predictions, probabilities, python, volumes

CONFIGS = ROOT / "configs"
TENSOR = {"required": ["type", "format", "num_channels", "spatial_shape", "dtype", "value_range"]}
SCHEMA = {  # what MONAI's schema 20240725 requires
    "required": [
        *("schema", "version", "monai_version", "pytorch_version", "numpy_version", "required_packages_version"),
        *("task", "description", "authors", "copyright", "network_data_format"),
    ],
    "properties": {
        "network_data_format": {
            "required": ["inputs", "outputs"],
            "additionalProperties": {"additionalProperties": TENSOR},
        }
    },
}


def stock(verb, config, *words, cwd):
    return python("-m", "monai.bundle", "run", verb, "--config_file", CONFIGS / f"{config}.json", *words, cwd=cwd)


def test_the_stock_commands_work_from_another_directory_on_real_slabs(shared, tmp_path):
    data = shared / "oasis1" / "cohort.csv"
    for verb, config, words in (
        ("training", "train", ["--model", "xfasnet", "--epochs", 1, "--out", "run"]),
        ("evaluation", "evaluate", ["--run_dir", "run", "--out", "scored"]),
        ("inference", "inference", ["--run_dir", "run", "--out", "applied"]),
    ):
        done = stock(verb, config, "--data", data, "--explain", 2, *words, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert len(list((tmp_path / words[-1] / "gradcam").glob("*.nii.gz"))) == 2
    tested = probabilities(tmp_path / "run")
    assert metrics(tmp_path / "scored")["n"] == len(tested) == 32
    np.testing.assert_allclose(probabilities(tmp_path / "scored"), tested, atol=1e-5)
    np.testing.assert_allclose(probabilities(tmp_path / "applied").loc[tested.index], tested, atol=1e-5)


@pytest.mark.parametrize(
    ("words", "message"), [(["--epohcs", 1], "Did you mean --epochs?"), (["--data", "gone.csv"], "does not exist")]
)
def test_the_stock_command_fails_in_one_line(tmp_path, words, message):
    done = stock("training", "train", *words, cwd=tmp_path)
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(("config", "kind"), [("train", "train"), ("evaluate", "infer"), ("inference", "infer")])
def test_the_configs_have_monais_properties(cohort, xfasnet_run, tmp_path, config, kind):
    options = {"layout::spacing": 4} if kind == "train" else {"run_dir": xfasnet_run}
    workflow = ConfigWorkflow(
        str(CONFIGS / f"{config}.json"), workflow_type=kind, data=cohort, out=tmp_path, logging_file=False, **options
    )
    workflow.initialize()
    assert workflow.check_properties() == []


def test_the_metadata_is_valid_and_describes_the_shipped_model(tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    meta = str(CONFIGS / "metadata.json")
    verify_metadata(meta_file=meta, filepath=str(tmp_path / "schema.json"))
    verify_net_in_out("network_def", meta, str(CONFIGS / "inference.json"))
    stored, true = json.loads((CONFIGS / "metadata.json").read_text()), metadata_of(open_model())
    assert all(stored[name] == true[name] for name in ("network_data_format", "eval_metrics", "description"))
    assert (ROOT / "bundle" / "models" / "model.pt").stat().st_size < 15e6


@pytest.mark.parametrize("model", ["xfasnet", "gscanet"])
def test_either_network_fits_its_metadata(cohort, tmp_path, request, model):
    trained = open_model(request.getfixturevalue(f"{model}_run"))
    (tmp_path / "metadata.json").write_text(json.dumps(metadata_of(trained)))
    options = {"data": cohort, "model": model, "inputs": ",".join(trained.recipe.inputs)}
    options["layout"] = {"spacing": 4, "slice_range": [-32, 0]} if model == "xfasnet" else {"spacing": 8}
    verify_net_in_out("classifier", str(tmp_path / "metadata.json"), str(CONFIGS / "train.json"), **options)
    (tmp_path / "metadata.json").write_text(
        json.dumps(metadata_of(trained)).replace('"num_channels": 3', '"num_channels": 5')
    )
    with pytest.raises(ValueError, match="output channel"):
        verify_net_in_out("classifier", str(tmp_path / "metadata.json"), str(CONFIGS / "train.json"), **options)


def test_help_does_not_import_torch():
    done = python("-X", "importtime", "-m", "adstage", "--help")
    assert "predict" in done.stdout
    assert not {"torch", "numpy"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_the_example_lists_describe_the_same_scans():
    table, listed = (read_cohort_table(ROOT / "data_lists" / f"example.{kind}").cells for kind in ("csv", "json"))
    assert table[["subject", "image", "label"]].values.tolist() == listed[["subject", "image", "label"]].values.tolist()


@pytest.mark.parametrize("run", ["format1/xfasnet", "format1/gscanet", "format2/gscanet", "format3/vgg"])
def test_a_stored_run_still_gives_its_answers(tmp_path, run):
    stored = ROOT / "tests" / "stored"
    adstage("evaluate", "--data", stored / "format1" / "cohort.csv", "--run", stored / run, "--out", tmp_path)
    np.testing.assert_allclose(probabilities(tmp_path), probabilities(stored / run), atol=1e-4)
    assert metrics(tmp_path)["baselines"].keys() == metrics(stored / run)["baselines"].keys()


def test_a_stored_run_with_volumes_and_its_own_reference_still_gives_its_answers(tmp_path):
    stored = ROOT / "tests" / "stored" / "format4" / "volumes"
    adstage("predict", MNI152_FILE_PATH, "--space", "mni", "--age", 70, "--run", stored, "--out", tmp_path)
    expected = json.loads((stored / "template.json").read_text())
    found = pd.concat([predictions(tmp_path), volumes(tmp_path)], axis=1).iloc[0]
    assert found[list(expected)].to_dict() == pytest.approx(expected, rel=5e-3)
    assert "segmenter" not in str(found["warnings"])


def test_a_stored_run_with_band_passed_pictures_and_a_sparse_head_still_gives_its_answers(tmp_path):
    stored = ROOT / "tests" / "stored" / "format4" / "pictures"
    adstage("predict", stored / "simulated.png", "--run", stored, "--out", tmp_path)
    expected = json.loads((stored / "simulated.json").read_text())
    assert predictions(tmp_path)["p_AD"].item() == pytest.approx(expected["p_AD"], abs=1e-4)


def test_a_stored_stacked_run_still_gives_its_answers_in_each_form(tmp_path):
    stored = ROOT / "tests" / "stored" / "format5" / "stacked"
    for number, person in enumerate(json.loads((stored / "template.json").read_text())):
        expected, out = person.pop("p_impaired"), tmp_path / str(number)
        pd.DataFrame([{"image": MNI152_FILE_PATH, "space": "mni", **person}]).to_csv(tmp_path / "c.csv", index=False)
        adstage("predict", tmp_path / "c.csv", "--run", stored, "--measure", False, "--explain", 0, "--out", out)
        assert predictions(out)["p_impaired"].item() == pytest.approx(expected, abs=1e-3)


def test_an_installed_wheel_predicts_with_the_shipped_model(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    subprocess.run(["git", "-C", ROOT, "checkout-index", "--all", f"--prefix={source}/"], check=True)
    done = python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source)
    assert done.returncode == 0, done.stderr
    scan = MNI152_FILE_PATH
    script = "import sys, adstage.cli as c; print(c.__file__); sys.exit(c.main())"
    done = python("-c", script, "predict", scan, "--space", "mni", "--out", tmp_path / "out", cwd=site)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(site))
    stated = re.search(r"`p_impaired` of (0\.\d+)", (ROOT / "bundle" / "README.md").read_text())
    assert predictions(tmp_path / "out")["p_impaired"].item() == pytest.approx(float(stated[1]), abs=0.002)
