name: torchparity review
description: Check a Transformer block against PyTorch, and put the causes of any difference at their lines and in the job summary.

inputs:
  command:
    description: A program that speaks the candidate protocol. It is split at spaces, and no shell reads it.
  class:
    description: A PyTorch class, as FILE.py:Class. Give this or command.
  against:
    description: The reference, as FILE.py:Class, package.module:Class or hf:NAME. Without it, torch.nn's layers are.
  set:
    description: Send only cases with these settings, as key=value,...
  allow:
    description: Findings that do not fail the job, as ID,...
  arguments:
    description: Further arguments for review, one on each line, such as --new=Block(d_model, nhead).
  working-directory:
    description: Where the review runs.
    default: .
  artifact:
    description: The name under which the HTML, JUnit and JSON reports are uploaded. Empty uploads nothing.
    default: torchparity-report

outputs:
  verdict:
    description: pass, fail or error.
    value: ${{ steps.review.outputs.verdict }}
  reports:
    description: The folder that holds report.html, report.xml, report.md and report.json.
    value: ${{ steps.review.outputs.reports }}

runs:
  using: composite
  steps:
    # A Go that the job already has stays first on the PATH, since the block may need that version.
    - id: go
      shell: bash
      run: if command -v go >/dev/null; then echo found=true >>"$GITHUB_OUTPUT"; fi
    - if: steps.go.outputs.found != 'true'
      uses: actions/setup-go@v6
      with:
        go-version: stable
        cache: false
    - name: Build torchparity
      shell: bash
      env:
        GOTOOLCHAIN: auto
        GOWORK: "off"
      run: go -C "$GITHUB_ACTION_PATH/../../.." build -buildvcs=false -o "$RUNNER_TEMP/torchparity-bin/" ./tools/torchparity
    # Inputs reach the script as variables, so that none is ever read as shell code.
    - name: Review
      id: review
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        REVIEW_COMMAND: ${{ inputs.command }}
        REVIEW_CLASS: ${{ inputs.class }}
        REVIEW_AGAINST: ${{ inputs.against }}
        REVIEW_SET: ${{ inputs.set }}
        REVIEW_ALLOW: ${{ inputs.allow }}
        REVIEW_ARGUMENTS: ${{ inputs.arguments }}
      run: bash "$GITHUB_ACTION_PATH/review.sh" "$RUNNER_TEMP/torchparity-bin/torchparity"
    - if: ${{ !cancelled() && inputs.artifact != '' && steps.review.outputs.reports != '' }}
      uses: actions/upload-artifact@v6
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.review.outputs.reports }}
