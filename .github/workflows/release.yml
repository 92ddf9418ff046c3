# Builds and tries the wheels and the image. For a tag, it also drafts a release with the wheels.
name: Release

on:
  push:
    tags: ["v*"]
  pull_request:
    paths:
      - .ci/check_wheel.py
      - .dockerignore
      - .github/workflows/release.yml
      - CMakeLists.txt
      - Dockerfile
      - kernels/cpu/**
      - pyproject.toml
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v5
        with:
          name: dist-source
          path: dist/*.tar.gz
          if-no-files-found: error

  # These are built from the source archive, which shows that it is whole.
  wheels:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/download-artifact@v6
        with:
          name: dist-source
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install cibuildwheel==4.3.5
      - run: python -m cibuildwheel --output-dir wheelhouse quantkit-*.tar.gz
      - uses: actions/upload-artifact@v5
        with:
          name: dist-${{ matrix.os }}
          path: wheelhouse/*.whl
          if-no-files-found: error

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: docker build --tag quantkit .
      - run: docker run --detach --name server --publish 127.0.0.1:8000:8000 quantkit HuggingFaceTB/SmolLM2-135M-Instruct
      - name: Wait for its health check
        run: |
          while [ "$(docker inspect --format '{{.State.Health.Status}}' server)" = starting ]; do sleep 2; done
          test "$(docker inspect --format '{{.State.Health.Status}}' server)" = healthy
      - name: Ask it a question
        run: |
          curl --fail --silent --show-error --output answer.json http://127.0.0.1:8000/v1/chat/completions \
            --json '{"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0, "max_tokens": 16}'
          grep Paris answer.json
      - name: Stop it
        run: |
          docker stop server
          test "$(docker wait server)" = 0
      - if: always()
        run: docker logs server

  release:
    if: github.event_name == 'push'
    needs: [wheels, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --generate-notes
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
