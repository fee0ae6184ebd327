name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1"
  workflow_call:

permissions:
  contents: read

jobs:
  # The bench boots nodes, so it needs root on a whole machine, and not a container.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/tools
      - name: Make room for the tools and the build, which take about 15 GB
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift
      # Ubuntu knows no Debian mirror, and its copy of Debian's keys is older than Debian 13.
      - name: Take Debian's mirror and keys from its container image
        run: |
          debian=$(docker create debian:12)
          sudo docker cp --follow-link "$debian:/usr/share/keyrings/debian-archive-keyring.gpg" /usr/share/keyrings/debian-archive-keyring.gpg
          docker cp "$debian:/etc/apt/sources.list.d/debian.sources" "$RUNNER_TEMP/debian.sources"
          mirror=$(awk '$1 == "URIs:" { print $2; exit }' "$RUNNER_TEMP/debian.sources")
          echo "DEBIAN_MIRROR=$mirror" >>"$GITHUB_ENV"
      # sudo resets PATH and HOME, which is where cargo, micromamba and the toolchain are found.
      - name: .ci/run
        run: sudo --preserve-env=CI,DEBIAN_MIRROR env "PATH=$PATH" "RUSTUP_HOME=$HOME/.rustup" .ci/run

  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/tools
      - run: make advisories
