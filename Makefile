PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo test check label benchmark model segmenter

install: .venv/installed

.venv/installed: requirements.txt setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation -e .
	touch $@

.venv/label: .venv/installed requirements-label.txt
	$(BIN)/pip install --quiet --no-deps -r requirements-label.txt
	touch $@

label: .venv/label

demo: .venv/installed
	$(BIN)/adstage demo

test: .venv/label
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

check: .venv/label
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# DATA is the folder of real scans that docs/benchmarks.md describes.
DATA ?= ../shared/data

# ANTsPy and PyRadiomics have no builds for the project's Python.
PEERS_PYTHON ?= python3.11
.venv-peers/installed: benchmarks/peers.txt
	$(PEERS_PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet -r benchmarks/peers.txt
	.venv-peers/bin/pip install --quiet --no-build-isolation pyradiomics==3.0.1
	touch $@

benchmark: .venv/label .venv-peers/installed
	$(BIN)/python benchmarks/run.py --data $(DATA) --peers .venv-peers/bin/python $(ONLY)

# Retrain the shipped model.
IMPAIRED := a Clinical Dementia Rating of 0.5 or more: very mild dementia or worse, as a clinician rated it, with no test for Alzheimer pathology
model: .venv/installed
	$(BIN)/python -m adstage.study.shipped $(DATA) adstage_shipped/cohort.csv
	$(BIN)/adstage cv --data adstage_shipped/cohort.csv --overlay shipped --folds 5 --repeats 3 --development \
		--teacher fs_hippocampus,fs_amygdala,fs_temporal_horn \
		--meanings '{"control": "a Clinical Dementia Rating (CDR) of 0", "impaired": "$(IMPAIRED)"}' \
		--scheduler local --threads 1 --out adstage_shipped/study
	$(BIN)/adstage export --run adstage_shipped/study --out adstage_shipped/export --no-onnx
	mkdir -p bundle/models
	cp adstage_shipped/export/adstage_model/models/* bundle/models/
	cp adstage_shipped/export/adstage_model/configs/metadata.json configs/

# Retrain the segmenter, a network on each of two cores, and fit the reference and the rescans' bands with it.
SEGMENTER := $(BIN)/python -m monai.bundle run --config_file configs/segmenter.json --data $(DATA) --out adstage_segmenter
segmenter: .venv/installed
	$(SEGMENTER) --part structures & structures=$$!; $(SEGMENTER) --part tissues && wait $$structures
	cp adstage_segmenter/*.pt bundle/anatomy/
	$(BIN)/python -m adstage.study.reference $(DATA) bundle/anatomy
