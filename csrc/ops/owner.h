// The owner of what is derived from a compressed pattern: that it is valid, and its entries in
// other orders. It is attached to the plain indices, so whatever holds those shares it, and it
// is freed with them.
//
// Only eager calls give a pattern an owner: within a compiled graph, memory is reused without
// notice.
#pragma once

#include <mutex>

#include "common/private_api.h"
#include "ops/product_cache.h"

namespace sparse_ext {

// A pattern's entries in the order in which one product adds them. See ops/regroup.h.
struct Regrouped {
  Tensor offsets;
  Tensor plain;  // Undefined if there are `lines`.
  Tensor order;  // The original entry for each of these.
  Tensor lines;  // If most lines would be empty: each entry's line, and `offsets` are per entry.
  std::shared_ptr<ProductCache> cache;  // If it is kept.
};

struct Analyses;

class PatternOwner final : public internals::Attachment {
 public:
  enum class Origin {
    Unknown,
    Result,  // We made them, if they have no owner yet.
    Copy,    // Likewise, and any change in place that no call has seen yet was ours.
  };

  // Gives the indices an owner if they have none, and lets it follow changes made in place since.
  //
  // Version counters are trusted only for arrays that we made. The replay of a CUDA graph writes
  // without moving them, so on such a device that trust is not given under capture, and it ends
  // with a change in place, which a graph may have recorded.
  //
  // No counter sees a write to raw memory. So our arrays are also sealed, and once a seal is broken
  // they are compared with their checksums.
  static void adopt(at::TensorList indices, Origin origin);

  // The analyses of direct solvers. They check the pattern themselves, so the indices may be of any
  // layout, and may have changed.
  static std::shared_ptr<const Analyses> analyses_of(const Tensor& index);
  static void keep_analyses(const Tensor& index, std::shared_ptr<const Analyses>);

  // What one operator call may know and keep. With no owner that is nothing.
  class Visit {
   public:
    Visit() = default;
    Visit(const Device& device, at::TensorList indices);

    bool remembers() const { return is_certain_; }
    // What is left to check of indices that must be below `width`.
    Check needed_check(int64_t width) const;
    void note_valid(int64_t width) const;

    // Of the pattern as it is stored, or null.
    std::shared_ptr<ProductCache> cache() const;

    // `compute`'s result, now or kept under `key`. A kept one that the indices may have outgrown is
    // used only if `still_holds`.
    Regrouped regrouped(IntArrayRef key, c10::function_ref<Regrouped()> compute,
                        c10::function_ref<bool(const Regrouped&)> still_holds) const;

   private:
    // The first time, this takes the checksums. After that, a difference makes the owner doubt what
    // it has, or is a fault where the host would have to wait to learn of it.
    void compare_checksums() const;

    std::shared_ptr<PatternOwner> owner_;
    const Device* device_ = nullptr;
    std::optional<ChecksumTask> uncompared_;  // The arrays, if a write to them may be unnoticed.
    bool is_certain_ = false;                 // That the indices are as the owner last saw them.
    bool may_keep_ = false;
  };

  explicit PatternOwner(at::TensorList trusted);  // Both arrays, or neither.

 private:
  // Which memory an index array is, and at which version.
  class Stamp {
   public:
    Stamp() = default;
    explicit Stamp(const Tensor& index);
    bool is_of(const Tensor& index) const {
      return storage_.is_of(index) && place_ == place_of(index);
    }
    bool fits(const Tensor& index) const;

   private:
    static std::array<int64_t, 3> place_of(const Tensor& index);

    internals::StorageWatch storage_;
    std::array<int64_t, 3> place_{};
    internals::VersionWatch version_;
  };

  struct Kept {
    DimVector key;
    Regrouped regrouped;
    bool is_certain;
  };

  bool fits(at::TensorList indices) const;
  void doubt();
  void drop_arrays();

  std::mutex mutex_;  // For all below.
  std::array<Stamp, 2> stamps_;
  std::array<std::optional<int64_t>, 2> aliases_{0, 0};  // Of each array, at the last call.
  Stream stream_ = nullptr;                              // Of the last eager call.
  bool is_sealed_ = false;                               // Both arrays, at the last call.
  Tensor checksums_;
  std::optional<int64_t> valid_width_;
  std::vector<Kept> kept_;
  std::shared_ptr<ProductCache> cache_;
  std::shared_ptr<const Analyses> analyses_;
};

}  // namespace sparse_ext
