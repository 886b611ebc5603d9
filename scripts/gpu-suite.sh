#!/usr/bin/env bash
# Runs the GPU tests, compute-sanitizer and the benchmarks on an existing build, offline.
#
# Usage: [STEPS="cpp norm"] scripts/gpu-suite.sh [FOLDER OF REAL SCANS]
#
# It needs build/wheel, and hotlayers_tests and libhotlayers_runners.so in build/cmake/tests/cpp.
# `make build` may have made them on another machine. It also needs a python3 with the package's
# dependencies, pytest, hypothesis, onnx and onnxruntime.
# The step `tensorrt` is run only if named, and needs a build with TensorRT_ROOT.
set -euo pipefail
if [ $# -gt 0 ]; then
  HOTLAYERS_SCANS=$(realpath "$1")
  export HOTLAYERS_SCANS
fi
cd "$(dirname "$0")/.."
tests=build/cmake/tests/cpp/hotlayers_tests

package=$(mktemp -d)
trap 'rm -rf "$package"' EXIT
python3 -m zipfile --extract build/wheel/*.whl "$package"
export PYTHONPATH=$package${PYTHONPATH:+:$PYTHONPATH}

# Without a GPU every test would be skipped, the benchmarks would time the CPU, and all would pass.
info=$(python3 -m hotlayers info)
echo "$info"
grep -q '^GPU code: *runs here' <<<"$info"

for step in ${STEPS:-cpp python stress memcheck racecheck demo norm stack conv lstm gru sparse}; do
  case $step in
    cpp) $tests --gtest_brief=1 --gtest_filter='*/Gpu' ;;
    tensorrt)
      LD_LIBRARY_PATH=build/cmake:build/cmake/bindings/tensorrt${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
        build/cmake/tests/cpp/hotlayers_tensorrt_tests --gtest_brief=1 ;;
    python) python3 -m pytest -q -m gpu ;;
    stress) # On each of the two paths.
      HOTLAYERS_STRESS_CASES=5000 python3 -m pytest -q -m gpu tests/python/test_stress.py::test_random_cases ;;
    memcheck | racecheck)
      compute-sanitizer --tool "$step" --error-exitcode 1 $tests --gtest_filter='*/Gpu-*AtScale*' ;;
    demo) python3 -m hotlayers demo ${HOTLAYERS_SCANS:+"$HOTLAYERS_SCANS/kitti_000000.bin"} ;;
    *) python3 -m hotlayers bench "$step" --output "bench-results/$step" \
         ${HOTLAYERS_SCANS:+--scans "$HOTLAYERS_SCANS"} ;;
  esac
done
