// Reshape, permutation and conversion between sparse formats: every unit of values gets a key, its
// place in a full result, and the sorted keys give the new pattern.
#include <ATen/record_function.h>

#include "ops/components.h"
#include "ops/new_pattern.h"
#include "ops/values.h"

namespace sparse_ext::ops {
namespace {

Rearrangement decoded(SymIntArrayRef from, SymIntArrayRef to, IntArrayRef dims, int64_t unit) {
  Rearrangement move{Format::decode(from), Format::decode(to), DimVector(dims)};
  move.to.coalesced = move.to.coalesced || !move.to.is_coo();
  const DimVector in_order = identity_order(move.from.dim());
  SPARSE_CHECK(dims.empty() ||
                   std::is_permutation(dims.begin(), dims.end(), in_order.begin(), in_order.end()),
               "expected dims to be a permutation of ", move.from.dim(), " dimensions, got ", dims);
  SPARSE_CHECK(move.from.numel() == move.to.numel() && move.to.numel() > 0,
               "expected two formats with the same, positive number of elements, got shapes ",
               move.from.sizes(), " and ", move.to.sizes());
  SPARSE_CHECK(unit > 0 && move.unit() % unit == 0, "expected unit to divide ", move.unit(),
               ", got ", unit);
  return move;
}

Tensor keys_of(const Device& device, const Pattern& pattern, const Rearrangement& move,
               int64_t unit) {
  const Placement at = pattern.placement({move.from, move.strides()}, unit);
  Tensor keys = device.empty({at.items()});
  device.run(device.kernels().keys.write_keys, at, key_map(move.to, unit),
             keys.mutable_data_ptr<int64_t>());
  return keys;
}

// The pattern of sorted keys. The constructor counts its entries, and allocates it.
class KeyedPattern {
 public:
  KeyedPattern(const Device& device, const Tensor& keys, const Format& format, int64_t unit,
               bool merge, NewPattern& out)
      : device_(device),
        kernels_(device.kernels().keys),
        out_(out),
        sorted_{keys.mutable_data_ptr<int64_t>(), keys.numel(), Divisor(format.entry_size() / unit),
                merge} {
    const int64_t chunks = ceil_div(sorted_.count, kernels_.chunk);
    if (merge) {
      entries_before_ = device.zeros({chunks + 1});
      entry_before_ = device.empty({chunks});
      sorted_.entries_before = entries_before_.mutable_data_ptr<int64_t>();
      sorted_.entry_before = entry_before_.mutable_data_ptr<int64_t>();
      device.run(kernels_.count_entries, sorted_);
      device.inclusive_scan(entries_before_);
    }
    const bool counts = merge && sorted_.count > 0;
    const Tensor measured = counts && !format.is_coo() && kernels_.place_units != nullptr
                                ? device.zeros({2})
                                : Tensor();
    if (!format.is_coo()) {
      check_range_of(out.compressed.scalar_type(), 0, sorted_.count);
      device.run(kernels_.offsets_from_keys, sorted_, out.view(), data_of<int64_t>(measured));
    }
    sizes = !counts              ? Sizes{sorted_.count, 0}
            : measured.defined() ? read_sizes(device, measured)
            : format.is_coo()    ? measure(device, entries_before_, 1, chunks)
                              : measure(device, out.compressed, format.matrices(), format.lines());
    out.allocate(sizes.total);
  }

  // Merging overwrites the keys with the target map.
  void write_indices() const { device_.run(kernels_.indices_from_keys, sorted_, out_.output()); }

  // Returns the target map.
  Tensor write_indices_and_values(const MoveTask& task) const {
    device_.run(kernels_.place_units, sorted_, out_.view(), task);
    return entry_before_;
  }

  const SortedKeys& sorted() const { return sorted_; }

  Sizes sizes;

 private:
  const Device& device_;
  const KeyKernels& kernels_;
  NewPattern& out_;
  SortedKeys sorted_;
  Tensor entries_before_;
  Tensor entry_before_;
};

class Rearranger {
 public:
  Rearranger(const Device& device, Pattern& pattern, const Rearrangement& move,
             const Tensor& values, ScalarType index_dtype)
      : out(device, move.to, index_dtype),
        device_(device),
        pattern_(pattern),
        move_(move),
        in_(contiguous(values)) {}

  void run(int64_t unit, bool merge, bool with_maps) {
    RECORD_FUNCTION("sparse_ext::sort", c10::ArrayRef<const c10::IValue>{});
    const Format& from = move_.from;
    const Format& to = move_.to;
    const OptionalKernels& optional = device_.kernels().optional;
    const bool keeps_positions = !from.is_coo() && !to.is_coo() && from.coalesced &&
                                 !from.is_blocked() && move_.dims.empty() &&
                                 from.shape == to.shape && from.dense_dim == to.dense_dim &&
                                 unit == from.entry_size();
    const bool flips = from.is_column_major() != to.is_column_major();
    const int64_t bytes = unit * in_.element_size();
    if (optional.transpose != nullptr && keeps_positions && flips && !merge) {
      pattern_.validate_now();
      transpose(with_maps);
    } else if (optional.count_blocks != nullptr && keeps_positions && !flips && merge &&
               !with_maps && is_one_word(bytes) && to.width() <= pattern_.nse() &&
               fits_int32(0, pattern_.nse()) &&
               (!to.is_column_major() || to.block_rows == 1 || to.block_columns == 1)) {
      pattern_.validate_now();
      gather_blocks();
    } else {
      pattern_.validate();
      if (!merge || with_maps || !assemble()) {
        sort(unit, merge, with_maps);
      }
    }
  }

  NewPattern out;
  Tensor values;
  Tensor source;
  Tensor target;
  int64_t largest = 0;

 private:
  bool is_one_word(int64_t bytes) const {
    return widest_word(address_of(bytes_of(in_)) | bytes) == bytes;
  }

  void allocate_values() {
    values = device_.empty(move_.to.values_shape(out.plain.size(-1)), in_.scalar_type());
  }

  void sort(int64_t unit, bool merge, bool with_maps) {
    Tensor keys = keys_of(device_, pattern_, move_, unit);
    const int64_t bound = move_.to.numel() / unit;
    const int64_t bytes = unit * in_.element_size();
    const auto sort_values = device_.kernels().optional.sort_values;
    if (sort_values != nullptr && !with_maps && bytes <= 4 && is_one_word(bytes)) {
      const Tensor sorted =
          device_.empty(merge ? in_.sizes() : IntArrayRef(move_.to.values_shape(keys.numel())),
                        in_.scalar_type());
      device_.run(sort_values, keys.mutable_data_ptr<int64_t>(), bytes_of(in_),
                  mutable_bytes_of(sorted), static_cast<int>(bytes), keys.numel(), bound);
      in_ = sorted;
    } else {
      source = device_.sort(keys, bound);
    }
    const KeyedPattern keyed(device_, keys, move_.to, unit, merge, out);
    largest = keyed.sizes.largest;
    if (device_.kernels().keys.place_units != nullptr && merge && move_.from.coalesced &&
        !move_.from.is_coo() && !move_.to.is_coo()) {
      allocate_values();
      target = keyed.write_indices_and_values(move_task(in_, values, source, {}, unit));
      return;
    }
    if (const auto merge_sorted = device_.kernels().optional.merge_sorted;
        merge_sorted != nullptr && merge && !with_maps && !move_.to.is_coo() &&
        unit == move_.to.entry_size() && is_one_word(bytes)) {
      allocate_values();
      device_.run(merge_sorted, keyed.sorted(), out.view(),
                  move_task(in_, values, source, keys, unit));
      return;
    }
    keyed.write_indices();
    target = merge ? keys : Tensor();
    keys.reset();
    if (!source.defined() && !target.defined()) {
      values = in_;
      return;
    }
    allocate_values();
    MoveTask task = move_task(in_, values, source, target, unit);
    task.leaves_gaps = unit != move_.to.entry_size();
    device_.run(device_.kernels().values.merge, task);
  }

  // Whether the kernel for nearly sorted triplets has done it.
  bool assemble() {
    const Format& from = move_.from;
    const Format& to = move_.to;
    const auto kernel = device_.kernels().optional.assemble;
    if (kernel == nullptr || !from.is_coo() || to.is_coo() || to.is_blocked() || to.dim() != 2 ||
        from.shape != to.shape || from.dense_dim > 0 || !move_.dims.empty()) {
      return false;
    }
    const auto allocate = [&](int64_t nse) {
      out.allocate(largest = nse);
      allocate_values();
      return AssemblyTask::Arrays{index_array(out.plain), values.mutable_data_ptr()};
    };
    device_.run(kernel, AssemblyTask{element_of(in_.scalar_type()), pattern_.coordinates(),
                                     to.is_column_major() ? 1 : 0, in_.const_data_ptr(),
                                     index_array(out.compressed), allocate});
    return values.defined();
  }

  void transpose(bool with_maps) {
    out.allocate(pattern_.nse());
    allocate_values();
    // Single words travel with their indices. Anything larger is fetched afterwards.
    const int64_t bytes = move_.to.entry_size() * in_.element_size();
    const bool carries_values = is_one_word(bytes);
    TransposeTask task{pattern_.compressed(), out.view()};
    if (with_maps || !carries_values) {
      source = device_.empty({pattern_.nse()});
      task.order = source.mutable_data_ptr<int64_t>();
    }
    if (carries_values) {
      task.values = bytes_of(in_);
      task.out_values = mutable_bytes_of(values);
      task.entry_bytes = bytes;
    }
    device_.run(device_.kernels().optional.transpose, task);
    if (!carries_values) {
      device_.run(device_.kernels().values.merge,
                  move_task(in_, values, source, {}, move_.to.entry_size()));
    }
  }

  void gather_blocks() {
    const Format& to = move_.to;
    const OptionalKernels& kernels = device_.kernels().optional;
    BlockingTask task{pattern_.compressed(),
                      out.view(),
                      move_.from.lines() / to.lines(),
                      move_.from.width() / to.width(),
                      bytes_of(in_),
                      nullptr,
                      to.dense_size() * in_.element_size()};
    const Tensor starts = device_.zeros({to.offset_count()});
    device_.run(kernels.count_blocks, task, starts.mutable_data_ptr<int64_t>() + 1);
    device_.inclusive_scan(starts);
    const Sizes sizes = measure(device_, starts, to.matrices(), to.lines());
    largest = sizes.largest;
    out.allocate(sizes.total);
    allocate_values();
    task.out = out.view();
    task.out_values = mutable_bytes_of(values);
    device_.run(device_.kernels().patterns.write_offsets, index_array(starts), 1, /*padded=*/false,
                task.out);
    device_.run(kernels.fill_blocks, task);
  }

  const Device& device_;
  Pattern& pattern_;
  const Rearrangement& move_;
  Tensor in_;
};

}  // namespace

std::tuple<Tensor, Tensor> reindex(TensorList indices, SymIntArrayRef format,
                                   SymIntArrayRef new_format, IntArrayRef dims,
                                   ScalarType index_dtype) {
  const Device device("conversion", first_index(indices));
  const auto move = decoded(format, new_format, dims, 1);
  SPARSE_CHECK(move.keeps_order(), "expected formats that keep the values in order, got ", format,
               " and ", new_format);
  Pattern pattern(device, indices, move.from);
  pattern.validate();
  const KeyKernels& kernels = device.kernels().keys;
  const int64_t unit = move.unit();
  NewPattern out(device, move.to, index_dtype);
  if (move.to.is_coo()) {
    const Placement at = pattern.placement({move.from, move.strides()}, unit);
    out.allocate(at.items());
    device.run(kernels.reshape_to_coo, at, Divisor(unit), out.output());
  } else if (!move.from.is_coo() && unit == move.from.entry_size()) {
    out.allocate(pattern.nse());
    device.run(kernels.reshape_lines, pattern.compressed(), out.view());
  } else {
    const Tensor keys = keys_of(device, pattern, move, unit);
    KeyedPattern(device, keys, move.to, unit, /*merge=*/false, out).write_indices();
  }
  return {out.compressed, out.plain};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> rearrange(
    const Tensor& values, TensorList indices, SymIntArrayRef format, SymIntArrayRef new_format,
    IntArrayRef dims, SymInt given_unit, bool merge, bool with_maps, ScalarType index_dtype) {
  const int64_t unit = concrete(given_unit);
  const Device device("conversion", values);
  const auto move = decoded(format, new_format, dims, unit);
  SPARSE_CHECK(merge || unit == move.to.entry_size(), "expected merge for entries of ",
               move.to.entry_size(), " elements and a unit of ", unit);
  Pattern pattern(device, indices, move.from);
  pattern.check_values(values);
  Rearranger result(device, pattern, move, values, index_dtype);
  result.run(unit, merge, with_maps);
  return {result.values,
          result.out.compressed,
          result.out.plain,
          with_maps ? result.source : device.empty({0}),
          with_maps && merge ? result.target : device.empty({0}),
          merge ? on_host(result.largest) : device.empty({0})};
}

}  // namespace sparse_ext::ops
