// Prints the float32 GFLOP/s of `threads` threads that do nothing but fused multiply-adds.
// Usage: fma_peak THREADS. Built by benchmarks/tools/measure.py for one vector width.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>

typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));

volatile Vector kept;

int main(int, char** arguments) {
  constexpr int kChains = 12;
  constexpr int kSteps = 5'000'000;
  // For some seconds: at first the threads may share a core, or other work may hold it.
  constexpr int kAttempts = 300;
  const int threads = std::atoi(arguments[1]);
  volatile float opaque = 0.5F;
  double best = 0;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
#pragma omp parallel num_threads(threads)
    {
      const Vector factor = Vector{} + opaque;
      Vector chains[kChains];
      for (Vector& chain : chains) {
        chain = Vector{} + opaque;
      }
      for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
        for (Vector& chain : chains) {
          chain = chain * factor + factor;
        }
      }
      Vector sum{};
      for (const Vector& chain : chains) {
        sum += chain;
      }
      kept = sum;
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, 2.0 * threads * kSteps * kChains * (VECTOR_BYTES / 4) / seconds.count() / 1e9);
  }
  std::printf("%f\n", best);
}
