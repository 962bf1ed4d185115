export GOTOOLCHAIN := go1.27.3

LINT_VERSION := v2.15.0
LINT := .cache/lint-$(LINT_VERSION)/golangci-lint
BENCHMARKS := index tokenizer events router picker policy fleet eviction store transfer misses $(if $(TRACES),live)
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64

.PHONY: help build demo test test-deps lint linter fuzz e2e gpu-check bench release check-install check-deploy clean

build: ## Write the static binary bin/stoker.
	CGO_ENABLED=0 go build -ldflags '-X main.version=$(VERSION)' -o bin/stoker ./cmd/stoker

demo: build ## Compare round-robin with cache-aware routing on simulated engines.
	bin/stoker demo

# The race detector needs a C compiler; without one the tests run without it. Vetting is left to lint.
test: build ## Run the tests. Those that need test-deps are skipped without it.
	go test $(if $(filter 1,$(shell go env CGO_ENABLED)),-race) -vet=off -timeout 20m ./...
	$(if $(wildcard .cache/py/bin/pytest)$(STOKER_TEST_STRICT),.cache/py/bin/python -m pytest --quiet python,@echo "skipped the connector's tests: run make test-deps")

test-deps: ## Install the Python packages, tokenizer files, browser and Prometheus that tests use.
	scripts/test-deps.sh

# Without cgo they reuse what build has compiled.
lint: $(LINT) test-deps ## Run the linters and type checkers.
	CGO_ENABLED=0 $(LINT) run
	CGO_ENABLED=0 go vet -tags e2e ./...
	.cache/py/bin/ruff check
	.cache/py/bin/ruff format --check
	git ls-files '*.py' ':!*/testdata/*' | xargs -r .cache/py/bin/python -m mypy

linter: $(LINT)

fuzz: test-deps ## Run each fuzz test for FUZZTIME (5m), JOBS at once. ONLY=store chooses by package or name.
	scripts/fuzz.sh

e2e: build test-deps ## Install real engines and test against them. ONLY=sglang runs one part.
	scripts/e2e.sh $(ONLY)

# It builds nothing, so that it runs on a machine without Go or a network.
gpu-check: ## Check and time the connector's CUDA path with bin/stoker. PYTHON must have PyTorch.
	$(or $(PYTHON),python3) python/gpu_check.py $(if $(DEVICE),--device $(DEVICE))

bench: build test-deps ## Install the peers and measure beside them. ONLY=index runs one part.
	set -e; for part in $(or $(ONLY),$(BENCHMARKS)); do \
		bench/$$part/install.sh; \
		CGO_ENABLED=0 go run ./bench/$$part $(if $(TRACES),-traces $(TRACES)); \
	done

release: ## Write archives for PLATFORMS, the chart, the connector's wheel and their checksums to dist.
	scripts/release.sh '$(VERSION)' $(PLATFORMS)

check-install: ## Install outside the checkout, from dist and from git, and run what was installed.
	scripts/check-install.sh

check-deploy: ## Check the Dockerfiles, the Compose file, the chart and the manifests with their own tools.
	scripts/check-deploy.sh

help: ## List these targets.
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-14s %s\n", $$1, $$2 }' Makefile

clean: ## Remove everything that was built or installed.
	rm -rf bin dist bench/out .cache

$(LINT):
	GOBIN=$(abspath $(@D)) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)
