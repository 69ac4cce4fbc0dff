#!/bin/sh
# Usage: tidy.sh TORCH_INCLUDE FILE. CUDA files are read as C++, through the emulation's headers.
case $2 in
  csrc/cpu/*) device=-fopenmp ;;
  *) device="-Itest/emulation/include -include cuda_runtime.h" ;;
esac
report=$(clang-tidy --quiet "$2" -- -x c++ -std=c++20 -Icsrc -isystem "$1" $device 2>&1) && exit
echo "$report"
exit 1
