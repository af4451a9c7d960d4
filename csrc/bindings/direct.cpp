// The commonest inference calls, checked and allocated here. On a tiny input, doing that in Python
// takes longer than eager PyTorch's whole call. Each op returns None for anything but the plainest
// arguments, and Python's general path then serves the call or names what is wrong with it.
#include <algorithm>
#include <cmath>

#include "bindings/backend.h"

namespace ff::bindings {
namespace {

using torch::headeronly::ScalarType;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// Larger results gain nothing. They go to Python, as does a call that finds no memory here.
constexpr double kMostElements = 1 << 22;

bool is_small(const Tensor& x, double growth = 1) {
  const ScalarType type = x.scalar_type();
  return (type == ScalarType::Float || type == ScalarType::BFloat16 || type == ScalarType::Half) &&
         x.dim() > 0 && x.numel() > 0 && x.numel() * growth <= kMostElements;
}

bool matches(const Tensor* tensor, const Tensor& x, Sizes sizes) {
  return !tensor || (tensor->scalar_type() == x.scalar_type() && tensor->sizes().equals(sizes));
}

bool broadcasts(const OptionalTensor& mask, const Tensor& x, Sizes scores) {
  if (!mask) return true;
  const Sizes sizes = mask->sizes();
  return (mask->scalar_type() == ScalarType::Bool || mask->scalar_type() == x.scalar_type()) &&
         sizes.size() <= scores.size() &&
         std::equal(sizes.rbegin(), sizes.rend(), scores.rbegin(),
                    [](Index size, Index wanted) { return size == 1 || size == wanted; });
}

// Of x's dtype and shape, but `width` wide. Dense, with dimensions in the order of x's if `like_x`.
OptionalTensor allocate(const Tensor& x, Index width, bool like_x = false) {
  const Index rank = x.dim();
  std::vector<Index> layout(3 * rank);
  Index *sizes = layout.data(), *strides = sizes + rank, *order = strides + rank;
  std::ranges::copy(x.sizes(), sizes);
  sizes[rank - 1] = width;
  for (Index i = 0; i < rank; ++i) order[i] = rank - 1 - i;
  if (like_x) {
    const Sizes given = x.strides();
    std::stable_sort(order + 1, order + rank,
                     [&](Index a, Index b) { return given[a] < given[b]; });
  }
  for (Index i = 0, stride = 1; i < rank; stride *= sizes[order[i++]]) strides[order[i]] = stride;
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(x.get(), &dtype));
  return try_allocate(x, dtype, rank, sizes, strides);
}

OptionalTensor softmax(Tensor scores, OptionalTensor mask, double scale) {
  if (!is_small(scores) || scores.dim() > 4 || !broadcasts(mask, scores, scores.sizes())) return {};
  const OptionalTensor out = allocate(scores, scores.sizes().back());
  if (!out) return {};
  Backend backend(scores);
  const MatrixGrid shape = FF_INPUT(scores).grid();
  backend.run(SoftmaxForward{shape,
                             FF_MASK(mask).grid_like(shape),
                             FF_OUTPUT(out).grid(),
                             {},
                             static_cast<float>(scale),
                             false,
                             {}});
  return out;
}

OptionalTensor add_norm(Tensor x, OptionalTensor residual, OptionalTensor weight,
                        OptionalTensor bias, double eps, bool centered) {
  if (!is_small(x) || !x.is_contiguous()) return {};
  const Index width = x.sizes().back();
  if (!matches(pointer_to(residual), x, x.sizes()) || (residual && !residual->is_contiguous()) ||
      !matches(pointer_to(weight), x, {width}) || !matches(pointer_to(bias), x, {width})) {
    return {};
  }
  const OptionalTensor out = allocate(x, width);
  if (!out) return {};
  Backend backend(x);
  backend.run(AddNormForward{FF_INPUT(x).matrix(),
                             FF_INPUT(residual).matrix(),
                             FF_INPUT(weight).matrix(),
                             FF_INPUT(bias).matrix(),
                             FF_OUTPUT(out).matrix(),
                             {},
                             static_cast<float>(eps),
                             centered,
                             {}});
  return out;
}

OptionalTensor linear(Tensor x, Tensor weight, OptionalTensor bias, int64_t activation) {
  if (weight.dim() != 2 || x.dim() == 0 || x.numel() == 0) return {};
  const Index inputs = x.sizes().back(), outputs = weight.size(0);
  if (!is_small(x, 1. * outputs / inputs) || !x.is_contiguous() ||
      !matches(&weight, x, {outputs, inputs}) || !matches(pointer_to(bias), x, {outputs})) {
    return {};
  }
  const OptionalTensor out = allocate(x, outputs);
  if (!out) return {};
  Backend backend(x);
  const Projection projection{FF_INPUT(weight).matrix(),
                              {.out = FF_OUTPUT(out).matrix(),
                               .bias = FF_INPUT(bias).matrix(),
                               .activation = activation_from(activation)}};
  backend.run(Linear{FF_INPUT(x).matrix(), &projection, 1});
  return out;
}

OptionalTensor attention(Tensor query, Tensor key, Tensor value, OptionalTensor mask,
                         std::optional<double> scale, bool is_causal, bool enable_gqa) {
  if (query.dim() != 4 || key.dim() != 4) return {};
  // On a GPU, a call with much arithmetic may be another backend's.
  if (!is_small(query, kOnGpu ? std::max(1., key.size(2) / 512.) : 1)) return {};
  const Sizes q = query.sizes();
  const Index key_heads = key.size(1), keys = key.size(2),
              key_sizes[] = {q[0], key_heads, keys, q[3]};
  const bool are_grouped = enable_gqa && key_heads > 0 && q[1] % key_heads == 0;
  if (q[3] > Backend::kWidestHead || (key_heads != q[1] && !are_grouped) ||
      !matches(&key, query, key_sizes) || !matches(&value, query, key_sizes) ||
      !broadcasts(mask, query, {q[0], q[1], q[2], keys})) {
    return {};
  }
  const OptionalTensor out = allocate(query, q[3], true);
  if (!out) return {};
  Backend backend(query);
  Attention args{};
  args.query = FF_INPUT(query).grid();
  args.key = FF_INPUT(key).grid();
  args.value = FF_INPUT(value).grid();
  args.mask = FF_MASK(mask).grid(q[0], q[1], q[2], keys);
  args.out = FF_OUTPUT(out).grid();
  args.sequences = q[0];
  args.max_queries = q[2];
  args.max_keys = keys;
  args.scale = static_cast<float>(scale.value_or(1 / std::sqrt(q[3])));
  args.window.is_causal = is_causal;
  backend.run(args);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedformer, m) {
  m.def(FF_OP(softmax_direct) "(Tensor scores, Tensor? mask, float scale) -> Tensor?");
  m.def(FF_OP(add_norm_direct) "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, bool centered) -> Tensor?");
  m.def(FF_OP(linear_direct) "(Tensor x, Tensor weight, Tensor? bias, int activation) -> Tensor?");
  m.def(FF_OP(attention_direct) "(Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale, bool is_causal, bool enable_gqa) -> Tensor?");
}

FF_IMPLEMENTATIONS(m) {
  m.impl(FF_OP(softmax_direct), TORCH_BOX(&softmax));
  m.impl(FF_OP(add_norm_direct), TORCH_BOX(&add_norm));
  m.impl(FF_OP(linear_direct), TORCH_BOX(&linear));
  m.impl(FF_OP(attention_direct), TORCH_BOX(&attention));
}

}  // namespace ff::bindings
