// The CUDA kernels' launchers. Each queues its work on a stream of the current device and returns.
#pragma once

#include <span>

#include "common/arguments.h"

namespace ff::cuda {

inline constexpr int kWidestHead = 128;

struct Card {
  int index;
  int multiprocessors;
  int shared_bytes;  // the most that one block may have
  int generation;    // the compute capability's first number, of the code that the card runs
};

Card card_of(int device);

class Context {
 public:
  void* stream = nullptr;
  Card card = {};

  // Uninitialised device memory, for the kernels that this call queues.
  virtual float* scratch(Index floats) = 0;

 protected:
  ~Context() = default;
};

// A dense matrix in scratch memory.
inline Matrix fresh_matrix(Index rows, Index cols, Dtype dtype, Context& context) {
  char* memory = reinterpret_cast<char*>(context.scratch(rows * cols * size_of(dtype) / 4));
  return {memory, dtype, rows, cols, cols, 1};
}

// The derivative of an epilogue, applied to `x weight^T` in place of its `grad_out`.
struct HiddenBackward {
  Matrix x, weight;
  ActivationBackward epilogue;
};

struct SumOfRows {
  Matrix x, out;
};

// `grad` is what reaches `x weight^T + bias`. The gradients are optional, and may be float32.
struct ProductBackward {
  Matrix x, weight, grad, grad_weight, grad_bias;
};

// `x weight^T`
struct Term {
  Matrix x, weight;
};

// Of up to three products, whose weights have one layout.
struct SumOfProducts {
  std::span<const Term> terms;
  Epilogue epilogue;
};

// `to = from * factor`, with zeros where `to` is the larger.
struct Cast {
  static constexpr int kMostAtOnce = 32;

  Matrix from, to;
  float factor = 1;
};

// Of products that have as many tokens.
struct WeightGradients {
  static constexpr int kMostProducts = 12;  // a launch has 4 KB for its parameters

  std::span<const ProductBackward> products;
};

// A matrix, or its transpose if that is what has dense rows.
inline Matrix stored(const Matrix& m) { return m.col_stride == 1 ? m : m.transposed(); }

// Any card runs these.
void run(std::span<const Cast> casts, Context& context);
void run(const SumOfRows& args, Context& context);
void run(const SoftmaxForward& args, Context& context);
void run(const SoftmaxBackward& args, Context& context);
void run(const AddNormForward& args, Context& context);
void run(const AddNormBackward& args, Context& context);
void run(const CrossEntropy& args, Context& context);
void run(const Rotary& args, Context& context);
void run(const ActivationForward& args, Context& context);
void run(const ActivationBackward& args, Context& context);

// These need sm_80. The products take half precision only.
void run(const Attention& args, Context& context);
void run(const AttentionBackward& args, Context& context);
void run(const Linear& args, Context& context);
void run(const HiddenBackward& args, Context& context);
void run(const Layers& args, Context& context);

// These need Hopper's products, and operands that suit them.
bool suits_backward(const Matrix& operand, const Card& card);
bool suits_backward(std::span<const ProductBackward> products, const Card& card);
bool have_one_layout(std::span<const ProductBackward> products);
void run(const SumOfProducts& args, Context& context);
void run(const WeightGradients& args, Context& context);

// Why the current device cannot run the first group or the second, or null if it can.
const char* row_kernel_problem();
const char* tensor_core_problem();

}  // namespace ff::cuda
