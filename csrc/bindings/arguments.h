// Turns an op's tensors into the views that kernels take. Python has already checked what a user
// can get wrong; the checks here make sure that no call of a private op reads or writes astray.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "common/arguments.h"
#include "common/errors.h"

namespace ff::bindings {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Raises ValueError in Python.
[[noreturn]] void reject(const char* name, const std::string& problem);

inline void require(bool condition, const char* name, const char* problem) {
  if (!condition) reject(name, problem);
}

// A tensor argument, perhaps absent. Accessors of an absent one return an absent view.
class Argument {
 public:
  // A state is written only in part.
  enum Use { kInput, kMask, kOutput, kState };

  Argument(const char* name, const Tensor* tensor, Use use);

  // All leading dimensions as rows, which must be evenly spaced.
  Matrix matrix() const;
  Matrix matrix(Index rows, Index cols) const;
  // One row, whose row stride is 0.
  Matrix vector(Index cols) const { return matrix(1, cols); }

  // Up to four dimensions; or (tokens, heads, width), as one sample, if `packed`.
  MatrixGrid grid(bool packed = false) const;
  // The same, of a given shape, to which an input may broadcast.
  MatrixGrid grid(Index samples, Index heads, Index rows, Index cols, bool packed = false) const;
  MatrixGrid grid_like(const MatrixGrid& other, bool packed = false) const {
    return grid(other.samples, other.heads, other.first.rows, other.first.cols, packed);
  }

 private:
  [[noreturn]] void reject_shape(std::initializer_list<Index> expected) const;

  const char* name_;
  Use use_;
  char* data_ = nullptr;
  Dtype dtype_ = Dtype::kAbsent;
  Index rank_ = 0;
  const Index *sizes_ = nullptr, *strides_ = nullptr;
};

inline const Tensor* pointer_to(const Tensor& tensor) { return &tensor; }
inline const Tensor* pointer_to(const OptionalTensor& tensor) {
  return tensor ? &*tensor : nullptr;
}

#define FF_INPUT(tensor) Argument(#tensor, pointer_to(tensor), Argument::kInput)
#define FF_MASK(tensor) Argument(#tensor, pointer_to(tensor), Argument::kMask)
#define FF_OUTPUT(tensor) Argument(#tensor, pointer_to(tensor), Argument::kOutput)

// On the device of `like`, or nothing if there is no memory.
OptionalTensor try_allocate(const Tensor& like, int32_t dtype, Index rank, const Index* sizes,
                            const Index* strides);

Dropout dropout_from(const OptionalTensor& seeds, double probability, Index place = 0);
Window window_from(bool is_causal, int64_t left, int64_t right);
Activation activation_from(int64_t code);

// Cumulative sequence lengths, whose values are not looked at.
Offsets offsets_in(const char* name, const Tensor& offsets);
// A checked copy of such lengths, on the host, over `tokens` tokens.
std::vector<Index> offsets_from(const char* name, const Tensor& offsets, Index tokens,
                                Index longest);

}  // namespace ff::bindings
