# Builds the wheel, tests it where there is no CUDA toolkit, and attaches it to the release.
name: Wheel

on:
  release:
    types: [published]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    # Its C library is that of manylinux_2_28, which torch's wheels ask for too.
    container: nvidia/cuda:13.0.1-devel-rockylinux8
    steps:
      - run: dnf install -y gcc-toolset-13-gcc-c++ git python3.12
      - uses: actions/checkout@v4
      - name: Build
        shell: bash
        run: |
          alternatives --set python3 /usr/bin/python3.12
          source /opt/rh/gcc-toolset-13/enable
          scripts/build-wheel build-wheel dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*manylinux_2_28*.whl
          if-no-files-found: error

  test:
    needs: build
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          name: wheel
          path: dist
      - run: scripts/check-wheel dist/*.whl

  attach:
    if: github.event_name == 'release'
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheel
      - run: gh release upload "$GITHUB_REF_NAME" ./*.whl --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
