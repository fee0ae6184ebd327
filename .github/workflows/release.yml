name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

concurrency: release-${{ github.ref }}

env:
  RELEASE_TAG: ${{ github.ref_name }}

jobs:
  tag:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: make release-tag

  ci:
    needs: tag
    uses: ./.github/workflows/ci.yml

  # Debian 12 has a glibc old enough to build for AL2023, and the image's libraries for both architectures.
  build:
    needs: tag
    runs-on: ubuntu-24.04
    container: rust:1-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/tools
      - run: make release
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: dist
          path: target/dist
          if-no-files-found: error
          overwrite: true
          retention-days: 7

  # Only this job may write, and it runs no crate's code.
  publish:
    needs: [ci, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/tools
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: dist
          path: target/dist
      - run: make release-publish REPOSITORY="ghcr.io/$GITHUB_REPOSITORY"
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
          REGISTRY_USER: ${{ github.actor }}
          REGISTRY_PASSWORD: ${{ github.token }}
