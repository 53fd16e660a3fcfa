#!/usr/bin/env bash
# Runs the torchparity given as $1 on the action's inputs, and exits with its status.
set -euo pipefail

reports=$(mktemp -d "$RUNNER_TEMP/torchparity-report.XXXXXX")
args=(review --json --html "$reports/report.html" --junit "$reports/report.xml" --markdown "$reports/report.md")
args+=(--annotations "$reports/annotations.txt" ${REVIEW_AGAINST:+"--against=$REVIEW_AGAINST"})
args+=(${REVIEW_SET:+"--set=$REVIEW_SET"} ${REVIEW_ALLOW:+"--allow=$REVIEW_ALLOW"})
while read -r argument; do
  args+=(${argument:+"$argument"})
done <<<"${REVIEW_ARGUMENTS:-}"
args+=(${REVIEW_CLASS:+"$REVIEW_CLASS"})
if [ -n "${REVIEW_COMMAND:-}" ]; then
  read -r -a words <<<"${REVIEW_COMMAND//$'\n'/ }"
  args+=(-- "${words[@]}")
fi

status=0
"$1" "${args[@]}" >"$reports/report.json" || status=$?
case $status in
  0) verdict=pass ;;
  1) verdict=fail ;;
  *) verdict=error ;;
esac
printf 'verdict=%s\nreports=%s\n' "$verdict" "$reports" >>"$GITHUB_OUTPUT"

if [ -f "$reports/report.md" ]; then
  cat "$reports/report.md" >>"$GITHUB_STEP_SUMMARY"
  # The report quotes the block's own output, which the runner must not take for workflow commands.
  token="torchparity-$RANDOM$RANDOM$RANDOM"
  echo "::stop-commands::$token"
  cat "$reports/report.md"
  echo "::$token::"
fi
if [ -f "$reports/annotations.txt" ]; then
  tail -n +2 "$reports/annotations.txt"
fi
exit "$status"
