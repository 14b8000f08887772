# docs/testing.md describes these targets and their settings.

CARGO ?= cargo
# Part of a test's name, such as `values::` or `kill`.
FILTER ?=
# Passed on to the demo, the benchmarks or the soak.
ARGS ?=
# The tests that need MariaDB, Chromium, promtool or user namespaces from the system.
EXTRAS = mariadb:: operator::page:: operator::metrics::promtool host::full_disk:: \
	sessions::inherited_limits time_zones::timestamp_keys \
	source::tests::only_a_crash source::tests::a_cascade_finds source::tests::the_dictionary_is_read
# Most tests wait for a server or a timer much of the time, so more of them run at once than there are cores.
export RUST_TEST_THREADS ?= $(shell cores=$$(nproc); echo $$((cores < 4 ? 2 * cores : 8)))
WITH_SERVERS = $(CARGO) run --locked --quiet --example with_servers --

.PHONY: build demo test test-extras test-matrix bench soak fuzz dist fixtures lint cargo

build: cargo
	$(CARGO) build --locked --release --package binlog2es

# The binary and the example are built together. Alone, the binary would get other features of libc and tokio, and
# all that depends on those would be built twice.
demo soak: cargo
	$(CARGO) build --locked --release --bin binlog2es --example $@
	$(CARGO) run --locked --release --quiet --example $@ -- $(ARGS)

test: cargo
	$(CARGO) test --locked --no-run
	$(WITH_SERVERS) $(CARGO) test --locked --no-fail-fast -- $(addprefix --skip ,$(EXTRAS)) $(FILTER)

test-extras: cargo
	$(CARGO) test --locked --no-run
	$(WITH_SERVERS) $(CARGO) test --locked --no-fail-fast -- $(or $(FILTER),$(EXTRAS))

test-matrix: cargo
	$(CARGO) test --locked --test blackbox --no-run
	$(CARGO) run --locked --quiet --example matrix -- $(FILTER)
	$(if $(FILTER)$(TEST_SETUP),,$(WITH_SERVERS) $(CARGO) test --locked --test blackbox -- --ignored)

bench: cargo
	$(CARGO) bench --locked --bench workloads -- $(ARGS)

# Needs `cargo install --locked cargo-fuzz`. It starts from the captured binlogs.
fuzz: cargo
	mkdir -p .fuzz/corpus && cp Cargo.lock .fuzz/
	$(CARGO) fuzz run --fuzz-dir .fuzz --sanitizer none binlog .fuzz/corpus $(wildcard fixtures/binlogs/*) -- \
		-max_total_time=1200 -max_len=8192 -malloc_limit_mb=256 $(ARGS)

dist: cargo
	packaging/dist.sh

fixtures: cargo
	$(CARGO) run --locked --example capture_binlogs

lint: cargo
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --all-targets -- -D warnings

cargo:
	@command -v $(CARGO) >/dev/null || { echo "Rust is not installed. Get it from https://rustup.rs" >&2; exit 2; }
