name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        script: [.ci/run, .ci/packages]
        python: ["3.14", "3.15"]
    runs-on: ubuntu-latest
    # Debian, as root, so that the scripts can install Chromium themselves.
    container:
      image: python:${{ matrix.python }}
      options: --init --shm-size=2g
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - run: ${{ matrix.script }}
        env:
          PYTHON: python${{ matrix.python }}
