// A graph reads weights by their addresses, and so must know when one has moved. Asking each from
// Python would take a quarter as long as a short query takes the card.
#include "bindings/arguments.h"

namespace ff::bindings {
namespace {

// A hash of where and how the tensors lie.
int64_t hash_of_places(std::vector<Tensor> tensors) {
  std::uint64_t hash = 0;
  const auto mix = [&](std::uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 29;
  };
  for (const Tensor& tensor : tensors) {
    mix(reinterpret_cast<std::uintptr_t>(tensor.data_ptr()));
    mix(static_cast<std::uint64_t>(tensor.scalar_type()) << 32 | tensor.dim());
    for (const Index size : tensor.sizes()) mix(size);
    for (const Index stride : tensor.strides()) mix(stride);
  }
  return hash;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedformer, m) { m.def("hash_of_places(Tensor[] tensors) -> int"); }

STABLE_TORCH_LIBRARY_IMPL(fusedformer, CompositeExplicitAutograd, m) {
  m.impl("hash_of_places", TORCH_BOX(&hash_of_places));
}

}  // namespace ff::bindings
