export GOTOOLCHAIN := go1.27.3

LINT_VERSION := v2.15.0
LINT := .cache/lint-$(LINT_VERSION)/golangci-lint
ONLY ?= index tokenizer events router policy fleet eviction store $(if $(TRACES),live)

.PHONY: build demo test test-deps lint e2e bench clean

build: ## Write the static binary bin/stoker.
	CGO_ENABLED=0 go build -o bin/stoker ./cmd/stoker

demo: build ## Compare round-robin with cache-aware routing on simulated engines.
	bin/stoker demo

# The race detector needs a C compiler; without one the tests run without it.
test: build ## Run the tests. Those that need test-deps are skipped without it.
	go test $(if $(filter 1,$(shell go env CGO_ENABLED)),-race) ./...
	$(if $(wildcard .cache/py/bin/pytest)$(STOKER_TEST_STRICT),.cache/py/bin/pytest --quiet python,@echo "skipped the connector's tests: run make test-deps")

test-deps: ## Install the Python packages and tokenizer files that tests compare against.
	scripts/test-deps.sh

lint: $(LINT) test-deps ## Run the linters and type checkers.
	$(LINT) run
	go vet -tags e2e ./...
	.cache/py/bin/ruff check
	.cache/py/bin/ruff format --check
	git ls-files '*.py' ':!*/testdata/*' | xargs -r .cache/py/bin/mypy

e2e: build test-deps ## Install real vLLM and llama.cpp, and test against them.
	scripts/e2e-deps.sh
	STOKER_TEST_STRICT=1 go test -tags e2e -count 1 -timeout 60m -v ./e2e
	STOKER_TEST_STRICT=1 go test -tags e2e -count 1 -run VLLM ./internal/prompt

bench: build test-deps ## Install the peers and measure beside them. ONLY=index runs one part.
	set -e; for part in $(ONLY); do \
		bench/$$part/install.sh; \
		CGO_ENABLED=0 go run ./bench/$$part $(if $(TRACES),-traces $(TRACES)); \
	done

clean: ## Remove everything that was built or installed.
	rm -rf bin bench/out .cache

$(LINT):
	GOBIN=$(abspath $(@D)) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)
