#!/usr/bin/env bash
# Builds the release binary and packs it into dist/. Given the path of a binary, packs that instead.
set -euo pipefail

binary=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."
if [[ -z $binary ]]; then
    cargo build --release --locked --package binlog2es
    binary=${CARGO_TARGET_DIR:-target}/release/binlog2es
fi

version=$("$binary" --version)
name=binlog2es-${version##* }-$(uname -m)-$(uname -s | tr '[:upper:]' '[:lower:]')
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
root=$stage/$name

mkdir -p "$root"/{completions,man,packaging} dist
install -m 755 "$binary" "$root/binlog2es"
"$binary" completions bash >"$root/completions/binlog2es.bash"
"$binary" completions zsh >"$root/completions/_binlog2es"
"$binary" completions fish >"$root/completions/binlog2es.fish"
"$binary" man >"$root/man/binlog2es.1"
# These keep their places, so that links between them still work.
cp -R README.md CHANGELOG.md docs migrations "$root"
cp packaging/{binlog2es.toml,binlog2es.service,prometheus-alerts.yml,grafana-dashboard.json} "$root/packaging"

tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner --mode=a+rX,go-w -czf "dist/$name.tar.gz" "$name"
(cd dist && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
echo "dist/$name.tar.gz"
