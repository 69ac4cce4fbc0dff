#!/bin/sh
# Usage: tidy.sh TORCH_INCLUDE CUDA_HOME FILE. CUDA files are read as C++.
case $3 in
  csrc/cpu/*) device=-fopenmp ;;
  *.cu) device="-isystem $2/include -include build_support/tidy_cuda.h" ;;
  *) device="-isystem $2/include" ;;
esac
report=$(clang-tidy --quiet "$3" -- -x c++ -std=c++20 -Icsrc -isystem "$1" $device 2>&1) && exit
echo "$report"
exit 1
