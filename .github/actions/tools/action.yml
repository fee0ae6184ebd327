name: Tools
description: Installs the Rust that Cargo.toml names, and micromamba. make installs the rest.
runs:
  using: composite
  steps:
    # The runner's own Rust moves on, and each new clippy has new lints.
    - shell: bash
      run: |
        version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
        rustup toolchain install "$version" --no-self-update --profile minimal --component clippy,rustfmt --target aarch64-unknown-linux-gnu
        rustup default "$version"
    - uses: mamba-org/setup-micromamba@d7c9bd84e824b79d2af72a2d4196c7f4300d3476 # v3.0.0
      with:
        init-shell: none
        post-cleanup: none
