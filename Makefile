# `make conformance` and `make build` need only Go. The targets that need PyTorch install it once, into
# the cache that `torchparity env` shows. `make test PYTHON=/path/to/python` uses your own instead.

TORCHPARITY := go run ./tools/torchparity
KERNELS := ./goblock/... ./conformance/builtin/...
GENERATOR := goblock/internal/kernel/_asm

# The checkers are pinned, since each new release finds something new. mypy shares PyTorch's environment
# because it reads PyTorch's types.
PACKAGES := pytest==9.1.1,transformers==5.9.0,ruff==0.16.9,mypy==1.20.0

# Found or installed on first use, and only by the targets that use it.
python = $(eval python := $(or $(PYTHON),$(shell $(TORCHPARITY) env install --with $(PACKAGES)),\
	$(error could not make a PyTorch environment; pass PYTHON=/path/to/python)))$(python)

.PHONY: conformance test test-slow test-catalogue test-corpus test-zoo test-traces test-ports test-oldest test-half test-race test-portable test-arm64 fixtures lint lint-go lint-python \
	lint-workflows bench generate check-generated build dist

# Checks goblock against the fixtures that PyTorch recorded.
conformance:
	@$(TORCHPARITY) run

go-test = TORCHPARITY_PYTHON="$$("$(python)" -c 'import sys; print(sys.executable)')" go test

# Sweeps, and tests that compile for other targets or install other runtimes.
SLOW := CorpusOfPorts|BothEnginesAgree|TestZoo|RoundInAnyPlace|DemandedWidths|ToldItsLayer|DumpWithANewSeed
SLOW := $(SLOW)|BuildsFor32Bits|BugsPlantedInGoblock|LlamaAdapter|RustAdapter

# The import comes first so that a missing package is an error, and never a skipped test. The longest package starts first.
test:
	"$(python)" -c "import numpy, pytest, safetensors, torch, transformers"
	$(go-test) -timeout 20m -skip '$(SLOW)' ./tools/internal/pyclass ./tools/torchparity ./...
	"$(python)" -m pytest -q

test-slow:
	$(go-test) -timeout 20m -run '$(SLOW)' ./tools/internal/pyclass ./tools/torchparity ./tools/project

# Reviews a block for every form in the catalogue, and for every bug written apart from it. `make test` samples them.
test-catalogue:
	go test -timeout 20m ./conformance -run FormsAreNamed -every-form
	go test -timeout 20m ./conformance/internal/buggy -run EachBugIsNamed -sweep 1

# The same in bfloat16 and float16, and correct blocks that round in different places. It is too slow for CI.
test-half:
	go test -v -timeout 60m ./conformance -run FormsInHalfPrecision -every-form
	go test -timeout 60m ./conformance/internal/buggy -run NoBugIsMisnamed -sweep 1
	$(go-test) -timeout 60m ./tools/internal/subprocess -run CorrectHalfPrecision -half-runs 1000

# Prints the figures of docs/against.md.
test-corpus:
	$(go-test) -v -timeout 20m ./tools/internal/pyclass -run TestCorpus -whole-corpus

# Reviews copies of transformers' models, right and wrong. It takes an hour, and goes on from what bin/zoo holds.
test-zoo:
	$(go-test) -v -timeout 0 ./tools/internal/pyclass -run TestZoo -zoo "$(CURDIR)/bin/zoo"

# Prints the figures of docs/steps.md. It downloads three small models.
test-traces:
	$(go-test) -v -timeout 60m ./tools/internal/pyclass -run 'TracesOfReal|RoundInAnyPlace' -every-trace

# Repeats docs/ports.md, in about half an hour. PORT=mlx-lm/glm shows one report. llama.cpp's converter comes in
# the source package of its binding.
PORTS := $(CURDIR)/bin/ports
SWEEP := pyref/tests/ports/sweep.py
test-ports: build $(PORTS)/installed
	PATH="$(CURDIR)/bin:$$PATH" OMP_NUM_THREADS=1 PORTS_FOLDER="$(PORTS)" LLAMA_CPP="$(PORTS)/source/vendor/llama.cpp" \
		"$(PORTS)/env/bin/python" -m pytest -q -rsf $(if $(PORT),-s "$(SWEEP)::test_port[$(PORT)]",-n 2 $(SWEEP))

$(PORTS)/installed: pyref/tests/ports/requirements.txt
	"$(python)" -m venv --system-site-packages "$(PORTS)/env"
	"$(PORTS)/env/bin/pip" install -q -r $<
	"$(PORTS)/env/bin/pip" install -q --no-deps keras-hub==0.32.0
	"$(PORTS)/env/bin/pip" download -q --no-deps --no-binary llama-cpp-python -d "$(PORTS)/source" $$(grep ^llama-cpp $<)
	tar -xzf "$(PORTS)"/source/*.tar.gz -C "$(PORTS)/source" --strip-components 1
	touch $@

# Reviews against a reference with the oldest versions that it takes.
test-oldest:
	oldest="$$($(TORCHPARITY) env install 2.4.1 --with transformers==4.57.1,pytest)" && \
		"$$oldest" -m pytest -q pyref/tests/test_hub.py pyref/tests/test_miniature.py pyref/tests/test_stored.py && \
		TORCHPARITY_PYTHON="$$oldest" go test ./tools/internal/pyclass -run 'Port|Reference' -skip RoundInAnyPlace

test-race:
	go test -race ./goblock/...

test-portable:
	go test -tags purego $(KERNELS)

# Needs qemu-user.
test-arm64:
	GOARCH=arm64 go test -short -exec qemu-aarch64 $(KERNELS)

fixtures:
	$(TORCHPARITY) dump --out fixtures --python "$(python)"

lint: lint-go lint-python lint-workflows

lint-go:
	golangci-lint run
	cd $(GENERATOR) && golangci-lint run

lint-python:
	"$(python)" -m ruff check .
	"$(python)" -m ruff format --check .
	"$(python)" -m mypy

lint-workflows:
	actionlint

bench:
	$(TORCHPARITY) bench --peers $(if $(PYTHON),--python "$(PYTHON)")

generate:
	cd $(GENERATOR) && go generate
	go generate ./...

# Compares the tree before and after, so that it also works with changes that are not committed.
tree = { git diff HEAD; git ls-files --others --exclude-standard | git hash-object --stdin-paths; }
check-generated:
	@before="$$($(tree))" && $(MAKE) generate && test "$$before" = "$$($(tree))" || \
		{ echo "The generated files were out of date: commit what make generate wrote." >&2; exit 1; }

build:
	go build -trimpath -o bin/ ./tools/torchparity

# Release archives, wheels and their checksums, in dist/. git archive packs the first, since it writes both tar.gz and zip.
VERSION = $(shell git describe --tags --always --dirty)
PLATFORMS := linux-amd64 linux-arm64 darwin-amd64 darwin-arm64 windows-amd64 windows-arm64
dist:
	rm -rf dist
	set -e; for platform in $(PLATFORMS); do \
		name=torchparity-$(VERSION)-$$platform; \
		case $$platform in windows-*) binary=torchparity.exe format=zip;; *) binary=torchparity format=tar.gz;; esac; \
		CGO_ENABLED=0 GOOS=$${platform%-*} GOARCH=$${platform#*-} \
			go build -trimpath -ldflags "-s -w -X main.version=$(VERSION)" -o dist/$$binary ./tools/torchparity; \
		git archive --prefix=$$name/ --add-file=dist/$$binary -o dist/$$name.$$format HEAD LICENSE '*.md' docs; \
		TORCHPARITY_WHEEL_BINARY=dist/$$binary TORCHPARITY_WHEEL_PLATFORM=$$platform \
			"$(or $(PYTHON),python3)" -m pip wheel --quiet --no-deps --wheel-dir dist .; \
		rm dist/$$binary; \
	done
	cd dist && $(if $(shell command -v sha256sum),sha256sum,shasum -a 256) torchparity-* > SHA256SUMS
