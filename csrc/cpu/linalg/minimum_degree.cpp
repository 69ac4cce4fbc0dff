// Elimination on a quotient graph. An eliminated vertex becomes an "element", which stands for the
// clique of its neighbours. Vertices with the same neighbours are merged into one of more weight.
#include <algorithm>
#include <bit>
#include <utility>

#include "cpu/linalg/orderings.h"

namespace sparse_ext::cpu::linalg {
namespace {

class MinimumDegree {
 public:
  MinimumDegree(const Graph& graph, Index count)
      : count_(count),
        remaining_(graph.size()),
        lists_(graph.neighbours),
        used_(std::ssize(lists_)),
        vertices_(graph.size()),
        weights_(graph.size(), 1),
        marks_(graph.size(), 1),
        links_(graph.size()),
        by_degree_(graph.size() + 1, kNone),
        by_hash_(std::bit_ceil(graph.starts.size()), kNone) {
    lists_.resize(2 * lists_.size() + 2 * vertices_.size());
    for (Index v = 0; v < graph.size(); ++v) {
      const Index degree = count_of(graph.of(v));
      vertices_[v] = {.start = graph.starts[v], .length = degree, .degree = degree};
      links_[v].last_merged = v;
      enlist(v);
    }
  }

  Indices order(Interruption& interruption) {
    constexpr int64_t kWorkBetweenChecks = 4096;
    Indices order;
    order.reserve(count_);
    for (int64_t work = 0; count_of(order) < count_;) {
      while (by_degree_[least_degree_] == kNone) {
        ++least_degree_;
      }
      const Index pivot = by_degree_[least_degree_];
      eliminate(pivot);
      for (Index v = pivot; v != kNone; v = links_[v].next_merged) {
        order.push_back(v);
      }
      if (work += 1 + vertices_[pivot].length; work > kWorkBetweenChecks) {
        interruption.check();
        work = 0;
      }
    }
    return order;
  }

 private:
  // A vertex lists its elements and then its other neighbours. An element lists its vertices, and
  // its degree is their weight.
  struct Vertex {
    int64_t start = 0;
    Index length = 0;
    Index elements = 0;
    Index degree = 0;
    uint32_t hash = 0;
  };

  struct Links {
    Index next = kNone;  // Of the same degree or, while in the pivot's clique, of the same hash.
    Index previous = kNone;
    Index next_merged = kNone;
    Index last_merged = kNone;
  };

  static constexpr int64_t kAbsorbed = 0;  // The mark of an element that lies within a newer one.

  std::span<Index> list_of(Index v) {
    return {lists_.data() + vertices_[v].start, static_cast<size_t>(vertices_[v].length)};
  }

  void enlist(Index v) {
    if (v >= count_) {
      return;
    }
    const Index degree = vertices_[v].degree;
    const Index next = std::exchange(by_degree_[degree], v);
    links_[v].next = next;
    links_[v].previous = kNone;
    if (next != kNone) {
      links_[next].previous = v;
    }
    least_degree_ = smaller(least_degree_, degree);
  }

  void unlist(Index v) {
    if (v >= count_) {
      return;
    }
    const Links& own = links_[v];
    (own.previous == kNone ? by_degree_[vertices_[v].degree] : links_[own.previous].next) =
        own.next;
    if (own.next != kNone) {
      links_[own.next].previous = own.previous;
    }
  }

  void merge(Index v, Index into) {
    links_[links_[into].last_merged].next_merged = v;
    links_[into].last_merged = links_[v].last_merged;
    weights_[v] = 0;
    vertices_[v].length = 0;
  }

  void absorb(Index element) {
    marks_[element] = kAbsorbed;
    vertices_[element].length = 0;
  }

  // The lists in use never take more room than the graph did, so this frees at least half.
  void compact() {
    Indices packed(lists_.size());
    used_ = 0;
    for (Index v = 0; v < count_of(vertices_); ++v) {
      std::ranges::copy(list_of(v), packed.begin() + used_);
      vertices_[v].start = std::exchange(used_, used_ + vertices_[v].length);
    }
    lists_.swap(packed);
  }

  void eliminate(Index pivot) {
    unlist(pivot);
    remaining_ -= std::exchange(weights_[pivot], 0);
    form_clique(pivot);
    measure_elements(pivot);
    for (const Index v : list_of(pivot)) {
      update(v, pivot);
    }
    stamp_ += count_of(vertices_) + 1;
    merge_twins(pivot);

    Vertex& element = vertices_[pivot];
    Index* kept = list_of(pivot).data();
    for (const Index v : list_of(pivot)) {
      if (const Index weight = -weights_[v]; weight > 0) {
        weights_[v] = weight;
        const int64_t bound = int64_t{vertices_[v].degree} + element.degree;
        vertices_[v].degree = static_cast<Index>(smaller<int64_t>(bound, remaining_)) - weight;
        enlist(v);
        *kept++ = v;
      }
    }
    element.length = static_cast<Index>(kept - list_of(pivot).data());
    used_ = element.start + element.length;
  }

  // Makes the pivot an element. Its vertices have negative weights until it is finished.
  void form_clique(Index pivot) {
    if (used_ + remaining_ > std::ssize(lists_)) {
      compact();
    }
    Index* const clique = lists_.data() + used_;
    Index length = 0;
    Index degree = 0;
    const auto take = [&](std::span<const Index> candidates) {
      for (const Index v : candidates) {
        if (const Index weight = weights_[v]; weight > 0) {
          weights_[v] = -weight;
          degree += weight;
          clique[length++] = v;
          unlist(v);
        }
      }
    };
    const std::span own = list_of(pivot);
    for (const Index element : own.first(vertices_[pivot].elements)) {
      take(list_of(element));
      absorb(element);
    }
    take(own.subspan(vertices_[pivot].elements));
    vertices_[pivot] = {.start = used_, .length = length, .degree = degree};
  }

  // Marks each element that meets the clique with the stamp plus its weight outside the clique.
  void measure_elements(Index pivot) {
    for (const Index v : list_of(pivot)) {
      const Index weight = -weights_[v];
      for (const Index element : list_of(v).first(vertices_[v].elements)) {
        int64_t& mark = marks_[element];
        if (mark != kAbsorbed) {
          mark = (mark < stamp_ ? stamp_ + vertices_[element].degree : mark) - weight;
        }
      }
    }
  }

  // Drops from the vertex's list what the clique now covers, and bounds its degree outside it.
  void update(Index v, Index pivot) {
    Vertex& vertex = vertices_[v];
    const std::span list = list_of(v);
    Index kept = 0;
    int64_t outside = 0;
    uint32_t hash = 0;
    for (const Index element : list.first(vertex.elements)) {
      if (const int64_t weight = marks_[element] - stamp_; weight > 0) {
        outside += weight;
        hash += element;
        list[kept++] = element;
      } else {
        absorb(element);
      }
    }
    const Index elements = kept;
    for (const Index other : list.subspan(vertex.elements)) {
      if (weights_[other] > 0) {
        outside += weights_[other];
        hash += other;
        list[kept++] = other;
      }
    }
    if (kept == 0 && v < count_) {  // It goes with the pivot, at no more fill.
      vertices_[pivot].degree += weights_[v];
      remaining_ += weights_[v];
      merge(v, pivot);
      return;
    }
    // There is room, since the pivot or one of its elements was dropped.
    list[kept] = list[elements];
    list[elements] = list[0];
    list[0] = pivot;
    vertex.length = kept + 1;
    vertex.elements = elements + 1;
    vertex.degree = static_cast<Index>(smaller<int64_t>(vertex.degree, outside));
    if (v < count_) {
      vertex.hash = hash;
      links_[v].next = std::exchange(bucket_of(v, pivot), v);
    }
  }

  // Only a part of the table is used, so that it stays in cache.
  Index& bucket_of(Index v, Index pivot) {
    const size_t buckets = std::bit_ceil(4 * static_cast<size_t>(vertices_[pivot].length));
    return by_hash_[vertices_[v].hash & (smaller(buckets, by_hash_.size()) - 1)];
  }

  void merge_twins(Index pivot) {
    for (const Index member : list_of(pivot)) {
      if (weights_[member] == 0 || member >= count_) {
        continue;
      }
      for (Index v = std::exchange(bucket_of(member, pivot), kNone); v != kNone;
           v = links_[v].next) {
        merge_later_twins_into(v);
      }
    }
  }

  void merge_later_twins_into(Index v) {
    const Vertex& own = vertices_[v];
    bool is_marked = false;
    for (Index* link = &links_[v].next; *link != kNone;) {
      const Index other = *link;
      const Vertex& theirs = vertices_[other];
      bool is_twin =
          theirs.hash == own.hash && theirs.length == own.length && theirs.elements == own.elements;
      if (is_twin && !std::exchange(is_marked, true)) {
        for (const Index neighbour : list_of(v)) {
          marks_[neighbour] = stamp_;
        }
      }
      is_twin = is_twin && std::ranges::all_of(list_of(other), [&](Index neighbour) {
                  return marks_[neighbour] == stamp_;
                });
      if (is_twin) {
        weights_[v] += weights_[other];
        merge(other, v);
        *link = links_[other].next;
      } else {
        link = &links_[other].next;
      }
    }
    ++stamp_;
  }

  Index count_;
  Index remaining_;  // The weight that is not yet eliminated.
  Index least_degree_ = 0;
  Indices lists_;
  int64_t used_;
  int64_t stamp_ = 2;  // Above every older mark.
  std::vector<Vertex> vertices_;
  Indices weights_;  // 0 for elements and for merged vertices.
  std::vector<int64_t> marks_;
  std::vector<Links> links_;
  Indices by_degree_;
  Indices by_hash_;
};

}  // namespace

Indices minimum_degree(const Graph& graph, Index count, Interruption& interruption) {
  return MinimumDegree(graph, count).order(interruption);
}

}  // namespace sparse_ext::cpu::linalg
