// What extend_torch() plugs into ATen: a row for each operator.
#pragma once

#include "common/private_dispatch.h"
#include "native/front.h"

namespace sparse_ext {

// An ATen call's arguments by their place in its schema.
class AtenCall {
 public:
  explicit AtenCall(const internals::InterceptedCall& call) : call_(call) {}

  const c10::IValue& operator[](size_t i) const { return call_.arguments[i]; }
  size_t size() const { return call_.arguments.size(); }
  const Tensor& self() const { return tensor(0); }
  const Tensor& tensor(size_t i) const { return (*this)[i].toTensor(); }
  std::vector<Tensor> tensors(size_t i) const { return (*this)[i].toTensorVector(); }
  int64_t integer(size_t i) const { return concrete((*this)[i].toSymInt()); }
  bool flag(size_t i) const { return (*this)[i].toBool(); }
  at::Scalar scalar(size_t i) const { return (*this)[i].toScalar(); }
  // These are also for arguments that the overload lacks.
  bool has(size_t i) const { return i < size() && !(*this)[i].isNone(); }
  OptionalInt optional_integer(size_t i) const {
    return has(i) ? OptionalInt(integer(i)) : std::nullopt;
  }
  // One int counts as a list.
  std::optional<DimVector> integers(size_t i) const {
    return !has(i)               ? std::optional<DimVector>()
           : (*this)[i].isList() ? concrete(SymDimVector((*this)[i].toSymIntVector()))
                                 : DimVector{integer(i)};
  }

  // The operator's one result for other arguments.
  Tensor run_with(std::vector<c10::IValue> arguments) const {
    return call_.run_with(std::move(arguments))[0].toTensor();
  }

 private:
  internals::InterceptedCall call_;
};

// A set of kinds of operand.
enum Kinds : unsigned {
  kNoKind = 0,
  kCoo = 1,
  // These four are single matrices of numbers or blocks. The next four are batched or hybrid.
  kCsr = 2,
  kCsc = 4,
  kBsr = 8,
  kBsc = 16,
  kCsrBatch = 32,
  kCscBatch = 64,
  kBsrBatch = 128,
  kBscBatch = 256,
  kOnlyStrided = 512,  // For a conversion.
  kPadded = 1024,      // torch would take its padding for data, or erase the marks.
  kUnblocked = kCoo | kCsr | kCsc,
  kUnbatched = kUnblocked | kBsr | kBsc,
  kUnpadded = kPadded - 1,
  kEveryKind = kUnpadded | kPadded,
};

struct AtenRow {
  std::vector<const char*> names;
  // Gives a tuple for several results.
  c10::IValue (*ours)(const AtenCall&);
  // torch's own kernel gets the first try if all sparse operands are of these kinds. The second
  // set applies if one of them needs a gradient. Whichever is tried first, the other may follow.
  unsigned stock = kNoKind;
  unsigned stock_with_gradients = kNoKind;
  // Ours goes first after all if this is true.
  bool (*prefers_ours)(const AtenCall&) = nullptr;
  bool takes_strided = false;
};

std::vector<AtenRow> aten_rows();

}  // namespace sparse_ext
