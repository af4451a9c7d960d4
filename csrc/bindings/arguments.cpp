#include "bindings/arguments.h"

#include <stdexcept>

#include "bindings/backend.h"

namespace ff::bindings {
namespace {

using torch::headeronly::ScalarType;

Dtype dtype_of(const char* name, const Tensor& tensor, bool allows_bool) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Float) return Dtype::kFloat32;
  if (type == ScalarType::BFloat16) return Dtype::kBFloat16;
  if (type == ScalarType::Half) return Dtype::kFloat16;
  require(allows_bool && type == ScalarType::Bool, name,
          "has a dtype that the kernels do not take");
  return Dtype::kBool;
}

std::string describe(const Index* sizes, Index rank) {
  std::string text = "(";
  for (Index i = 0; i < rank; ++i) text += (i ? ", " : "") + std::to_string(sizes[i]);
  return text + ")";
}

}  // namespace

void reject(const char* name, const std::string& problem) { refuse(name + (" " + problem)); }

Argument::Argument(const char* name, const Tensor* tensor, Use use) : name_(name), use_(use) {
  if (!tensor) return;
  require(tensor->defined(), name, "is missing");
  Backend::require_device(name, *tensor);
  dtype_ = dtype_of(name, *tensor, use == kMask);
  const auto sizes = tensor->sizes();
  rank_ = sizes.size();
  sizes_ = sizes.data();
  strides_ = tensor->strides().data();
  const Index elements = tensor->numel();
  if (use == kOutput || use == kState) {
    data_ = static_cast<char*>(tensor->mutable_data_ptr());
    Index span = 1;
    for (Index i = 0; i < rank_; ++i) span += (sizes_[i] - 1) * strides_[i];
    require(elements == 0 || span >= elements, name, "overlaps itself");
    if (use == kOutput) Backend::prepare_output(data_, elements * size_of(dtype_));
  } else {
    data_ = static_cast<char*>(const_cast<void*>(tensor->const_data_ptr()));
  }
  require(data_ || elements == 0, name, "has no storage");
}

Matrix Argument::matrix() const {
  if (dtype_ == Dtype::kAbsent) return {};
  require(rank_ > 0, name_, "has no dimensions");
  const Index cols = sizes_[rank_ - 1];
  Index rows = 1, row_stride = 0;
  bool even = true;
  for (Index i = rank_ - 2; i >= 0; --i) {
    if (sizes_[i] == 1) continue;
    if (rows == 1) row_stride = strides_[i];
    even &= strides_[i] == rows * row_stride;
    rows *= sizes_[i];
  }
  require(even || rows * cols == 0, name_, "has rows that are not evenly spaced");
  return {data_, dtype_, rows, cols, row_stride, cols > 1 ? strides_[rank_ - 1] : 1};
}

Matrix Argument::matrix(Index rows, Index cols) const {
  const Matrix result = matrix();
  if (result && (result.rows != rows || result.cols != cols)) reject_shape({rows, cols});
  return result;
}

MatrixGrid Argument::grid(bool packed) const {
  if (dtype_ == Dtype::kAbsent) return {};
  require(packed ? rank_ == 3 : rank_ <= 4, name_, "has the wrong number of dimensions");
  Index sizes[4] = {1, 1, 1, 1}, strides[4] = {};
  for (Index i = 0; i < rank_; ++i) {
    sizes[4 - rank_ + i] = sizes_[i];
    strides[4 - rank_ + i] = sizes_[i] == 1 ? 0 : strides_[i];
  }
  const int heads = packed ? 2 : 1, rows = packed ? 1 : 2;
  const Matrix first{data_, dtype_, sizes[rows], sizes[3], strides[rows], strides[3]};
  return {first, sizes[0], sizes[heads], strides[0], strides[heads]};
}

MatrixGrid Argument::grid(Index samples, Index heads, Index rows, Index cols, bool packed) const {
  MatrixGrid result = grid(packed);
  if (!result) return result;
  const auto fit = [&](Index& size, Index wanted) {
    if (size != wanted && (size != 1 || use_ == kOutput))
      reject_shape({samples, heads, rows, cols});
    size = wanted;
  };
  fit(result.samples, samples);
  fit(result.heads, heads);
  fit(result.first.rows, rows);
  fit(result.first.cols, cols);
  return result;
}

void Argument::reject_shape(std::initializer_list<Index> expected) const {
  reject(name_, "has shape " + describe(sizes_, rank_) + ", which does not fit " +
                    describe(expected.begin(), expected.size()));
}

OptionalTensor try_allocate(const Tensor& like, int32_t dtype, Index rank, const Index* sizes,
                            const Index* strides) {
  int32_t device;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device));
  AtenTensorHandle result;
  const AOTITorchError error = aoti_torch_empty_strided(rank, sizes, strides, dtype, device,
                                                        like.get_device_index(), &result);
  return error == AOTI_TORCH_SUCCESS ? OptionalTensor(Tensor(result)) : std::nullopt;
}

Dropout dropout_from(const OptionalTensor& seeds, double probability, Index place) {
  require(probability >= 0 && probability <= 1, "dropout_p", "must be between 0 and 1");
  if (probability == 0) return {};
  require(seeds && seeds->scalar_type() == ScalarType::Long && seeds->numel() > place &&
              seeds->is_contiguous(),
          "seed", "must be one int64 for each dropout");
  Backend::require_device("seed", *seeds);
  // For a probability of 1 the threshold wraps to 0, and the scale drops everything.
  return {static_cast<const std::uint64_t*>(seeds->const_data_ptr()) + place,
          static_cast<std::uint32_t>(probability * (1 << 24)) << 8,
          probability < 1 ? static_cast<float>(1 / (1 - probability)) : 0.f};
}

Window window_from(bool is_causal, int64_t left, int64_t right) {
  const auto reach = [](Index keys) { return static_cast<int>(max(-1, min(keys, INT32_MAX))); };
  return {is_causal, reach(left), reach(right)};
}

Activation activation_from(int64_t code) {
  require(code >= 0 && code < kActivations, "activation", "is unknown");
  return static_cast<Activation>(code);
}

Offsets offsets_in(const char* name, const Tensor& offsets) {
  const ScalarType type = offsets.scalar_type();
  require(type == ScalarType::Int || type == ScalarType::Long, name, "must be int32 or int64");
  require(offsets.dim() == 1 && offsets.numel() > 0, name, "must be a vector, and not empty");
  Backend::require_device(name, offsets);
  Offsets view;
  view.data = offsets.const_data_ptr();
  view.stride = offsets.stride(0);
  view.is_int64 = type == ScalarType::Long;
  return view;
}

std::vector<Index> offsets_from(const char* name, const Tensor& offsets, Index tokens,
                                Index longest) {
  const Offsets given = offsets_in(name, offsets);
  std::vector<Index> values(offsets.numel());
  for (Index i = 0; i < std::ssize(values); ++i) {
    values[i] = given[i];
    const bool valid = i == 0 ? values[0] == 0
                              : values[i] >= values[i - 1] && values[i] - values[i - 1] <= longest;
    if (!valid) {
      reject(name, "must start at 0 and rise by 0 to " + std::to_string(longest) +
                       " a step, but entry " + std::to_string(i) + " is " +
                       std::to_string(values[i]));
    }
  }
  if (values.back() != tokens) {
    reject(name, "must end at the number of tokens, " + std::to_string(tokens) + ", but ends at " +
                     std::to_string(values.back()));
  }
  return values;
}

}  // namespace ff::bindings
