BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint bench evidence docs generate lock tools lint-deploy check-package check-slurm check-images

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	python3 -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# An extra of pyproject.toml, for the targets that need it.
.venv/.installed-%: $(INSTALLED)
	$(BIN)/pip install --quiet --editable '.[dev,$*]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/mssmplus-demo demo
	$(BIN)/mssmplus demo demo/derivatives/mssmplus participant --space fsaverage5
	$(BIN)/mssmplus demo demo/derivatives/mssmplus group

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python benchmarks/run.py

evidence: $(INSTALLED)
	$(BIN)/python benchmarks/real_people.py

docs: .venv/.installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# After a change to the command line or to a public docstring.
generate: $(INSTALLED)
	$(BIN)/python deploy/reference.py > docs/reference.md
	$(BIN)/python deploy/reference.py api > docs/api.md
	$(BIN)/mssmplus --bids-exec-spec > deploy/mssmplus.json

lock: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" deploy/lock.sh > .venv/requirements.txt
	mv .venv/requirements.txt deploy/

# With these, make test also runs the BIDS validator.
tools: .venv/.installed-tools

lint-deploy:
	shellcheck main deploy/*.sh
	hadolint --config deploy/hadolint.yaml Dockerfile
	actionlint

# Each script says on top what it needs.
check-package check-slurm check-images: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" deploy/$@.sh
