# Each target installs the tools that it needs into a cache: see docs/contributing.md.
SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.NOTPARALLEL:
.DEFAULT_GOAL := help
.PHONY: help demo check test rust format clippy lint-scripts lint-chart test-unit test-mongodb test-mongodb-7 test-e2e interop soak bench bench-operator generate

tools = source scripts/lib.sh; use_tools
# What tests call to check our output against other implementations.
CHECKERS := python node faketime
# The tests mostly wait, so more of them run at once than a small machine has cores.
export RUST_TEST_THREADS ?= 4
plain_yaml = { echo '\# Generated from the chart by `make generate`.'; \
	helm template pulse charts/pulse-operator --namespace pulse-system \
		--set image.repository=REGISTRY/pulse-operator,crds.install=false | \
	grep -v -e '^$$' -e '^\# Source:' -e 'helm.sh/chart:' -e 'managed-by: Helm'; }
sources = $(shell find . -name '$(1)' -not -path './target/*' -not -path '*/.*/*' -not -path '*/node_modules/*')

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  make %-15s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

demo: ## Deliver events on a throw-away cluster; KEEP=1 leaves it up
	@scripts/demo.sh

check: format clippy test-unit ## The quick part of the checks, for use while you work
	$(tools) $(CHECKERS); scripts/with-mongod.sh cargo test --locked --test mongodb -- \
		core:: http_sink:: --skip topologies::

test: format clippy lint-scripts lint-chart test-unit test-mongodb test-mongodb-7 test-e2e ## Run every check below

format: rust ## Check Rust formatting
	cargo fmt --check

clippy: rust ## Lint the crate, and the library without Kubernetes
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --lib --no-default-features -- -D warnings

lint-scripts: ## Lint and type-check all that is not Rust
	$(tools) linters; shellcheck --external-sources .ci/run $(call sources,*.sh)
	$(tools) linters; ruff check --no-cache . && ruff format --no-cache --check $(call sources,*.py)
	$(tools) linters; mypy --strict --cache-dir "$$PULSE_CACHE/mypy" \
		--python-executable "$$(scripts/tools.sh python)/python" $(call sources,*.py)
	$(tools) node; biome lint --error-on-warnings $(call sources,*.mjs)
	$(tools) node; tsc --noEmit --allowJs --checkJs --strict --module nodenext --target esnext --types node \
		--typeRoots "$$(scripts/tools.sh node)/../lib/node_modules/@types" $(call sources,*.mjs)
	$(tools) linters; selene $(call sources,*.lua)
	$(tools) linters; actionlint .github/workflows/*.yaml
	$(tools) python; openapi-spec-validator docs/openapi.yaml

lint-chart: ## helm lint, and that deploy/ is current
	$(tools) helm; helm lint --strict charts/pulse-operator --values e2e/values.yaml
	$(tools) helm; helm lint --strict charts/pulse-operator --values e2e/values.yaml \
		--set 'watchNamespaces={a,b},clusterName=lint,replicas=2,gateway.enabled=true' \
		--set monitoring.podMonitors=true,monitoring.alerts=true,monitoring.dashboard=true
	$(tools) helm; $(plain_yaml) | diff deploy/operator.yaml - || die 'run `make generate`'

test-unit: rust ## Unit and documentation tests
	cargo test --locked --lib
	cargo test --locked --doc

test-mongodb: rust ## Tests on a MongoDB 8.0 replica set; ARGS filters them
	$(tools) $(CHECKERS); scripts/with-mongod.sh cargo test --locked --test mongodb -- $(ARGS)

test-mongodb-7: rust ## The core of those on MongoDB 7.0
	$(tools) $(CHECKERS); MONGODB_VERSION=7.0 scripts/with-mongod.sh cargo test --locked --test mongodb -- \
		--include-ignored core:: time_of_day_steps_back

test-e2e: rust ## Tests on a real cluster; ARGS filters them, and KEEP=1 reuses the cluster
	@if reason=$$(e2e/cluster.sh check); then e2e/run.sh $(ARGS); else \
		echo "NOT RUN: the cluster tests, because $$reason." >&2; [[ $${CI:-} != true ]] || exit 1; fi

interop: rust ## Tests beside the real Node Pulse, which PULSE_NODE_MODULE names
	@: "$${PULSE_NODE_MODULE:?set it to the entry file of @orion-js/pulse}"
	$(tools) node; scripts/with-mongod.sh \
		cargo test --locked --test mongodb -- --ignored --nocapture --test-threads 1 interop::

soak: rust ## The fault suite at length: a million events and 136 faults
	$(tools) $(CHECKERS); FAULT_EVENTS=1000000 FAULT_ROUNDS=8 scripts/with-mongod.sh \
		cargo test --locked --release --test mongodb -- --nocapture no_fault_loses

bench: rust ## Speed beside other queues and MongoDB's bare writes; ARGS picks scenarios
	$(tools) node; [[ $${BENCH_QUICK:-} ]] || BENCH_RIVALS=$${BENCH_RIVALS-$$(scripts/tools.sh rivals)}; \
		export BENCH_RIVALS; MONGODB_CACHE_GB=4 scripts/with-mongod.sh \
		cargo bench --locked --profile "$${BENCH_PROFILE:-bench}" --bench speed -- $(ARGS)

bench-operator: rust ## The operator and pools at scale, on a throw-away cluster; ARGS picks scenarios
	e2e/scale.sh $(ARGS)

generate: rust ## Write the CRD and its reference from the Rust types, and deploy/ from the chart
	$(tools) helm; $(plain_yaml) >deploy/operator.yaml
	REGENERATE=1 cargo test --locked --lib the_generated_files_are_current

rust:
	@source scripts/lib.sh; need_rust
