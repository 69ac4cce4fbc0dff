// Dense @ dense at single elements, for a panel of the depth that fits in registers.
#pragma once

#include "cpu/simd/sums.h"

namespace sparse_ext::cpu::simd {
namespace {

// Four entries at a time. Those that a run leaves over go with the next.
template <int kVectors, class Index>
__attribute__((noinline)) void sample_panel_by(const PanelSample& sample) {
  constexpr int64_t kDepth = int64_t{kVectors} * kLanes<float>;
  constexpr int kLinesAhead = 2;
  const PanelSample s = sample;
  const auto* offsets = static_cast<const Index*>(s.offsets.data) + s.lines.begin;
  const auto* plain = static_cast<const Index*>(s.plain.data) + offsets[0];
  int64_t cursors[kMostLines + kLinesAhead] = {};
  for (int64_t i = 0; i < s.lines.size(); ++i) {
    cursors[i] = offsets[i] - offsets[0];
  }
  for (int64_t first = 0; first < s.width; first += s.run) {
    const int64_t bound = first + s.run;
    for (int64_t i = 0; i < s.lines.size(); ++i) {
      Sums<float, 1, kVectors> x;
      x.load(s.x + i * kDepth, 0, AllLanes<float>{});
      const auto dots = [&](const auto& entry_of) __attribute__((always_inline)) {
        Vec<float> sums[4];
        SPARSE_UNROLL
        for (int n = 0; n < 4; ++n) {
          const float* y = in_register(s.y + plain[entry_of(n)] * kDepth);
          sums[n] = x.at[0][0] * load(y);
          SPARSE_UNROLL
          for (int v = 1; v < kVectors; ++v) {
            sums[n] = multiply_add(x.at[0][v], load(y + v * kLanes<float>), sums[n]);
          }
        }
        return sums_of_four(sums);
      };
      int64_t entry = cursors[i];
      const int64_t end = offsets[i + 1] - offsets[0];
      const int64_t lead = cursors[i + kLinesAhead] - entry;
      for (; entry + 4 <= end && plain[entry + 3] < bound; entry += 4) {
        prefetch(plain, (entry + lead) * sizeof(Index));
        prefetch(s.sums, (entry + lead) * sizeof(float));
        Short<float> sums;
        std::memcpy(&sums, s.sums + entry, sizeof(sums));
        sums += dots([&](int n) { return entry + n; });
        std::memcpy(s.sums + entry, &sums, sizeof(sums));
      }
      cursors[i] = entry;
      if (bound >= s.width && entry < end) {
        const Short<float> sums = dots([&](int n) { return smaller(entry + n, end - 1); });
        for (int n = 0; entry + n < end; ++n) {
          s.sums[entry + n] += sums[n];
        }
      }
    }
  }
}

inline void sample_panel(const PanelSample& s) {
  const auto with = [&]<class Index>(Index) {
    const int64_t vectors = s.depth / kLanes<float>;
    (vectors == kWideVectors       ? sample_panel_by<kWideVectors, Index>
     : vectors == kWideVectors / 2 ? sample_panel_by<kWideVectors / 2, Index>
                                   : sample_panel_by<kWideVectors / 4, Index>)(s);
  };
  s.plain.wide ? with(int64_t{}) : with(int32_t{});
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
