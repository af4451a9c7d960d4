// Decodes what fusedformer.layers.encoding encodes.
#pragma once

#include "bindings/backend.h"

namespace ff::bindings {

// A table on the host, of at least so many rows of 8-byte numbers.
template <class Row>
const Row* rows_of(const char* name, const Tensor& table, torch::headeronly::ScalarType type,
                   Index rows) {
  require(table.defined() && table.is_cpu() && table.scalar_type() == type && table.dim() == 2 &&
              table.is_contiguous() && table.size(0) >= rows && table.size(1) * 8 == sizeof(Row),
          name, "is not a table of sublayers");
  return static_cast<const Row*>(table.const_data_ptr());
}

// A call on `x`, which is (samples, tokens, width), or packed and cut by `cu_seq`.
Layers tokens_of(Backend& backend, const Tensor& x, const OptionalTensor& cu_seq, Index longest);

// Sublayers `begin` to `end`. Their widths are noted in `args`. Weights have x's dtype, or `other`.
std::vector<Sublayer> decode(const std::vector<Tensor>& weights, const Tensor& codes,
                             const Tensor& numbers, Index begin, Index end, Layers& args,
                             Dtype other = Dtype::kAbsent);

// What a call gives one attention. For packed tokens, the bias is a table of relative positions.
struct Mask {
  const Tensor *bias, *cos, *sin;
  Window window;
};

// With `angles_may_repeat`, they may be one sample's, and serve all.
void apply(const Mask& mask, const Layers& args, bool angles_may_repeat, Sublayer& attention);

Index sharers_of(const Sublayer& attention, const Layers& args);
// The keys of each sample that this call projects.
Index new_keys(const Sublayer& attention, const Layers& args);

}  // namespace ff::bindings
