#!/usr/bin/env bash
# Calibrate, quantize and gate the sample model, as a CI job would.
#
#   samples/ci.sh [OUTPUT_FOLDER]
#
# The environment can set QTOOL, THREADS, and the limits MIN_INT8, MIN_SQNR, MIN_AGREEMENT and MIN_SPEEDUP.
# Exits 0 if every gate is met, 1 if one is missed, and 2 on bad input.
set -euo pipefail

samples=$(cd "$(dirname "$0")" && pwd)
out=${1:-build/ci}
qtool=${QTOOL:-qtool}
threads=${THREADS:-1}

"$qtool" calibrate "$samples/fashion.onnx" --data "$samples/calibration.npz" \
    -o "$out/fashion.calibration" --threads "$threads"

"$qtool" quantize "$samples/fashion.onnx" --calibration "$out/fashion.calibration" \
    -o "$out/fashion.int8.onnx" --threads "$threads"

# Judge on data that calibration never saw. The reports are written even when a gate is missed.
"$qtool" inspect "$out/fashion.int8.onnx" --reference "$samples/fashion.onnx" \
    --data "$samples/evaluation.npz" --labels "$samples/labels.txt" --threads "$threads" \
    --min-int8 "${MIN_INT8:-80}" \
    --min-sqnr "${MIN_SQNR:-20}" \
    --min-agreement "${MIN_AGREEMENT:-97}" \
    --min-speedup "${MIN_SPEEDUP:-1.1}" \
    --html "$out/report.html" --markdown | tee "$out/summary.md" | tee -a "${GITHUB_STEP_SUMMARY:-/dev/null}"
