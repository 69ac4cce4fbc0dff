// What nvcc has built in, declared for clang-tidy, which does not know this version of CUDA.
#pragma once

#include <cuda_runtime.h>

#undef __grid_constant__
#undef __launch_bounds__
#define __grid_constant__
#define __launch_bounds__(...)

extern const uint3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
int __syncthreads_or(int);
void __syncwarp(unsigned = ~0U);
unsigned __ballot_sync(unsigned, int);
int __popc(unsigned);
float __fdividef(float, float);
int __ffs(int);
int __clz(int);
int __popcll(unsigned long long);
int __ffsll(long long);
int __clzll(long long);
unsigned __float_as_uint(float);
float __uint_as_float(unsigned);
long long __double_as_longlong(double);
double __longlong_as_double(long long);
size_t __cvta_generic_to_shared(const void*);

template <class T>
T __shfl_sync(unsigned, T, int, int = 32);
template <class T>
T __shfl_xor_sync(unsigned, T, int);
template <class T>
T atomicOr(T*, T);
template <class T>
T atomicAdd(T*, T);
template <class T>
T atomicMax(T*, T);
template <class T>
T atomicExch(T*, T);
