name: Drift

# Records the fixtures afresh under other PyTorch releases, and compares them with the committed ones.
# The oldest is 2.5.1 because earlier releases give NaN for a fully masked row, as docs/drift.md shows.
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  fixtures:
    name: PyTorch ${{ matrix.torch }}, cases ${{ matrix.shard }}
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.5.1", "2.8.0", "2.10.0", "2.14.1", newest]
        # By first letter, so that a new group of cases cannot fall between the shards.
        shard: ["[a-d]*", "[e-l]*", "[m-z]*"]
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      TORCH: ${{ matrix.torch }}
      SHARD: ${{ matrix.shard }}
      TRANSFORMERS: transformers==5.9.0
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-go@v6
        with:
          go-version-file: go.mod
      - uses: astral-sh/setup-uv@v7
      - run: make build

      - name: Install PyTorch
        env:
          TORCHPARITY_INSTALLER: uv
          UV_TORCH_BACKEND: cpu
        run: |
          if [ "$TORCH" = newest ]; then TORCH=$(bin/torchparity env releases | tail -n 1); fi
          python=$(bin/torchparity env install "$TORCH" --with "$TRANSFORMERS")
          pinned=$(bin/torchparity env install --with "$TRANSFORMERS")
          printf 'PYTHON=%s\nPINNED=%s\n' "$python" "$pinned" >> "$GITHUB_ENV"

      - name: Record and compare
        run: |
          bin/torchparity dump --out recorded --case "$SHARD" --python "$PYTHON"
          bin/torchparity diff fixtures recorded --case "$SHARD" --markdown diff.md --html diff.html

      # Another release draws other dropout masks from the same seed, so diff skips those cases.
      - name: Replay the committed dropout masks
        if: ${{ !cancelled() && matrix.shard == '[a-d]*' }}
        run: bin/torchparity bisect --python "$PINNED" --python "$PYTHON" --case '*train' --case '*dropout*' --markdown replay.md

      - name: Summarise
        if: ${{ !cancelled() }}
        run: for file in diff.md replay.md; do [ ! -e "$file" ] || cat "$file"; done >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: failure()
        with:
          name: drift-${{ strategy.job-index }}
          path: |
            diff.html
            recorded/
