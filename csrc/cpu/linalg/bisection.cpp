// Vertex separators. One candidate comes from a multilevel search (Karypis and Kumar, 1998), and
// one from the levels of a breadth-first search, which are hard to beat on regular meshes.
#include <algorithm>
#include <array>
#include <deque>
#include <numeric>
#include <random>
#include <utility>

#include "cpu/linalg/orderings.h"

namespace sparse_ext::cpu::linalg {
namespace {

constexpr Index kCoarsest = 64;
constexpr double kLargestShare = 0.62;  // Of the weight, on one side.

// Seeded alike on every call.
using Random = std::minstd_rand;

Index below(Random& random, Index bound) {
  return static_cast<Index>(uint64_t{random()} * bound >> 31);
}

// Empty weights are all 1.
struct Weighted {
  const Graph& graph;
  Indices vertex_weights = {};
  Indices edge_weights = {};

  Index weight(Index v) const { return vertex_weights.empty() ? 1 : vertex_weights[v]; }
  Index edge_weight(int64_t edge) const { return edge_weights.empty() ? 1 : edge_weights[edge]; }
};

// Pairs each vertex with the free neighbour to which it is tied most, or with itself.
Indices heavy_partners(const Weighted& fine, Index heaviest, Random& random) {
  constexpr Index kWindow = 512;  // The order is random only within this, which keeps it in cache.
  const Graph& graph = fine.graph;
  Indices visits(graph.size());
  for (Index v = 0; v < graph.size(); ++v) {
    visits[v] = v;
    std::swap(visits[v], visits[v - below(random, v % kWindow + 1)]);
  }
  Indices partners(graph.size(), kNone);
  for (const Index v : visits) {
    if (partners[v] != kNone) {
      continue;
    }
    const Index room = heaviest - fine.weight(v);
    Index best = v;
    Index strongest = 0;
    for (int64_t edge = graph.starts[v]; edge < graph.starts[v + 1]; ++edge) {
      const Index other = graph.neighbours[edge];
      const Index tie =
          fine.edge_weight(edge) * (partners[other] == kNone) * (fine.weight(other) <= room);
      best = tie > strongest ? other : best;
      strongest = larger(strongest, tie);
    }
    partners[v] = best;
    partners[best] = v;
  }
  return partners;
}

// A graph with a vertex for each pair.
struct Coarser {
  Coarser(const Weighted& fine, const Indices& partners) : merged(partners.size()) {
    Index count = 0;
    for (Index v = 0; v < count_of(partners); ++v) {
      merged[v] = partners[v] >= v ? count++ : merged[partners[v]];
    }
    graph.starts.resize(count + 1);
    weighted.vertex_weights.resize(count);
    // The last place takes the edges within a pair.
    const int64_t spare = std::ssize(fine.graph.neighbours);
    graph.neighbours.resize(spare + 1);
    Indices& ties = weighted.edge_weights;
    ties.resize(spare + 1);
    std::vector<int64_t> places(count, -1);
    int64_t end = 0;
    for (Index v = 0; v < count_of(partners); ++v) {
      if (partners[v] < v) {
        continue;
      }
      const Index own = merged[v];
      const int64_t begin = end;
      const auto add = [&](Index member) {
        weighted.vertex_weights[own] += fine.weight(member);
        for (int64_t edge = fine.graph.starts[member]; edge < fine.graph.starts[member + 1];
             ++edge) {
          const Index other = merged[fine.graph.neighbours[edge]];
          const bool is_new = places[other] < begin;
          const int64_t place = is_new ? end : places[other];
          end += is_new;
          places[other] = place;
          graph.neighbours[place] = other;
          ties[place] += fine.edge_weight(edge);
        }
      };
      places[own] = spare;
      add(v);
      if (partners[v] != v) {
        add(partners[v]);
      }
      places[own] = -1;
      ties[spare] = 0;
      graph.starts[own + 1] = end;
    }
    graph.neighbours.resize(end);
  }

  Indices merged;  // For each finer vertex.
  Graph graph;
  Weighted weighted{graph};
};

struct Cut {
  Sides sides;
  std::array<int64_t, 3> weights{};
  Indices separator;

  // The separator's weight, and more for uneven sides.
  double cost() const {
    const auto product = static_cast<double>(weights[0] * weights[1]);
    return product == 0 ? HUGE_VAL : (static_cast<double>(weights[kSeparator]) + 0.01) / product;
  }
};

Cut cut_of(const Weighted& level, Sides sides) {
  Cut cut{std::move(sides), {}, {}};
  for (Index v = 0; v < level.graph.size(); ++v) {
    cut.weights[cut.sides[v]] += level.weight(v);
    if (cut.sides[v] == kSeparator) {
      cut.separator.push_back(v);
    }
  }
  return cut;
}

// A heap of vertices by their gains, which only rise.
class Gains {
 public:
  explicit Gains(Index size) : places_(size, kNone) {}

  bool empty() const { return heap_.empty(); }

  void insert(Index v, Index gain) {
    heap_.emplace_back();
    rise(count_of(heap_) - 1, {gain, v});
  }

  // Nothing happens to a vertex that is not in the heap.
  void add(Index v, Index amount) {
    if (const Index place = places_[v]; place != kNone) {
      rise(place, {heap_[place].gain + amount, v});
    }
  }

  Index take_best() {
    const Index best = heap_[0].vertex;
    const Item last = heap_.back();
    heap_.pop_back();
    Index place = 0;
    for (Index child = 1; child < count_of(heap_); child = 2 * place + 1) {
      child += child + 1 < count_of(heap_) && heap_[child + 1].gain > heap_[child].gain;
      if (heap_[child].gain <= last.gain) {
        break;
      }
      put(std::exchange(place, child), heap_[child]);
    }
    if (!heap_.empty()) {
      put(place, last);
    }
    places_[best] = kNone;
    return best;
  }

  void clear() {
    for (const Item& item : heap_) {
      places_[item.vertex] = kNone;
    }
    heap_.clear();
  }

 private:
  struct Item {
    Index gain;
    Index vertex;
  };

  void put(Index place, Item item) {
    heap_[place] = item;
    places_[item.vertex] = place;
  }

  void rise(Index place, Item item) {
    for (; place > 0 && heap_[(place - 1) / 2].gain < item.gain; place = (place - 1) / 2) {
      put(place, heap_[(place - 1) / 2]);
    }
    put(place, item);
  }

  std::vector<Item> heap_;
  Indices places_;
};

// Moves vertices from the separator to one side, which pulls their neighbours on the other side
// into it. A pass goes on through some losses, and then back to the best cut that it saw.
class Refiner {
 public:
  explicit Refiner(Index size) : gains_(size) {}

  void refine(const Weighted& level, Cut& cut) {
    constexpr int kMostPasses = 16;
    uint8_t to = cut.weights[0] < cut.weights[1] ? 0 : 1;
    for (int pass = 0, idle = 0; pass < kMostPasses && idle < 2; ++pass, to ^= 1) {
      idle = improve(level, cut, to) ? 0 : idle + 1;
    }
  }

 private:
  bool improve(const Weighted& level, Cut& cut, uint8_t to) {
    constexpr Index kMostLosses = 200;
    const uint8_t from = to ^ 1;
    Sides& sides = cut.sides;
    auto& weights = cut.weights;
    const auto move = [&](Index v, uint8_t side) {
      weights[sides[v]] -= level.weight(v);
      weights[side] += level.weight(v);
      sides[v] = side;
    };
    const auto enter = [&](Index v, Index relief) {
      Index gain = level.weight(v);
      for (const Index other : level.graph.of(v)) {
        gain -= sides[other] == from ? level.weight(other) : 0;
        if (relief > 0 && sides[other] == kSeparator) {
          gains_.add(other, relief);
        }
      }
      gains_.insert(v, gain);
    };
    for (const Index v : cut.separator) {
      enter(v, 0);
    }
    const double heaviest = kLargestShare * static_cast<double>(weights[0] + weights[1]);
    const Index patience = smaller(kMostLosses, 4 + count_of(cut.separator));
    double best = cut.cost();
    size_t kept = 0;
    moved_.clear();
    for (Index losses = 0; losses < patience && !gains_.empty(); ++losses) {
      const Index v = gains_.take_best();
      if (static_cast<double>(weights[to] + level.weight(v)) > heaviest) {
        break;
      }
      move(v, to);
      moved_.push_back(v);
      for (const Index other : level.graph.of(v)) {
        if (sides[other] == from) {
          move(other, kSeparator);
          moved_.push_back(other);
          enter(other, level.weight(other));
        }
      }
      if (cut.cost() < best) {
        best = cut.cost();
        kept = moved_.size();
        losses = 0;
      }
    }
    gains_.clear();
    for (; moved_.size() > kept; moved_.pop_back()) {
      move(moved_.back(), sides[moved_.back()] == to ? kSeparator : from);
    }
    cut.separator.insert(cut.separator.end(), moved_.begin(), moved_.end());
    std::erase_if(cut.separator, [&](Index v) { return sides[v] != kSeparator; });
    return kept > 0;
  }

  Gains gains_;
  Indices moved_;
};

// Grows side 0 breadth-first from `seed` to `share` of the weight. The frontier is the separator.
// `last` gets the vertex that was reached last.
Cut grown_from(const Weighted& level, Index seed, double share, int64_t total,
               Index* last = nullptr) {
  const Index size = level.graph.size();
  Sides sides(size, 1);
  Indices queue;
  queue.reserve(size);
  int64_t inside = 0;
  int64_t reached = 0;
  const auto reach = [&](Index v) {
    sides[v] = kSeparator;
    reached += level.weight(v);
    queue.push_back(v);
  };
  const double goal = 2 * share * static_cast<double>(total);
  for (size_t next = 0; static_cast<double>(inside + reached) < goal; ++next) {
    if (next == queue.size()) {  // Another component.
      while (sides[seed] != 1) {
        seed = (seed + 1) % size;
      }
      reach(seed);
    }
    const Index v = queue[next];
    sides[v] = 0;
    inside += level.weight(v);
    for (const Index other : level.graph.of(v)) {
      if (sides[other] == 1) {
        reach(other);
      }
    }
  }
  if (last != nullptr) {
    *last = queue.back();
  }
  return cut_of(level, std::move(sides));
}

Cut multilevel_cut(const Weighted& finest, Refiner& refiner, Interruption& interruption) {
  constexpr int kSeeds = 4;
  const Index total = finest.graph.size();
  Random random;
  std::deque<Coarser> levels;
  const auto coarsest = [&]() -> const Weighted& {
    return levels.empty() ? finest : levels.back().weighted;
  };
  for (Index before = INT32_MAX;
       coarsest().graph.size() > kCoarsest && coarsest().graph.size() < before - before / 8;) {
    before = coarsest().graph.size();
    levels.emplace_back(coarsest(), heavy_partners(coarsest(), 2 + total / kCoarsest * 2, random));
    interruption.check();
  }
  Cut best;
  for (int seed = 0; seed < kSeeds; ++seed) {
    Cut cut = grown_from(coarsest(), below(random, coarsest().graph.size()), 0.5, total);
    refiner.refine(coarsest(), cut);
    if (seed == 0 || cut.cost() < best.cost()) {
      best = std::move(cut);
    }
  }
  while (!levels.empty()) {
    const Indices& merged = levels.back().merged;
    Sides sides(merged.size());
    std::ranges::transform(merged, sides.begin(), [&](Index v) { return best.sides[v]; });
    levels.pop_back();
    best = cut_of(coarsest(), std::move(sides));
    refiner.refine(coarsest(), best);
    interruption.check();
  }
  return best;
}

}  // namespace

Sides bisect(const Graph& graph, Interruption& interruption) {
  const Weighted finest{graph};
  Refiner refiner(graph.size());
  Cut best = multilevel_cut(finest, refiner, interruption);
  Index farthest = 0;
  grown_from(finest, 0, 1, graph.size(), &farthest);
  Cut by_levels = grown_from(finest, farthest, 0.5, graph.size());
  refiner.refine(finest, by_levels);
  return std::move(by_levels.cost() < best.cost() ? by_levels.sides : best.sides);
}

}  // namespace sparse_ext::cpu::linalg
