// The CUDA kernels' launchers. Each queues its work on a stream of the current device and returns.
#pragma once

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

// The derivative of an epilogue, applied to `x weight^T` in place of its `grad_out`.
struct HiddenBackward {
  Matrix x, weight;
  ActivationBackward epilogue;
};

struct SumOfRows {
  Matrix x, out;
};

// Any card runs these.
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

// Why the current device cannot run the first group or the second, or null if it can.
const char* row_kernel_problem();
const char* tensor_core_problem();

}  // namespace ff::cuda
