// Keeping page faults out of the kernels.
#pragma once

#include "common/matrix.h"

namespace ff::cpu {

// Uninitialised floats, aligned to a cache line. They come from a stack that the thread borrows
// while it has any, so instances must live on the call stack. What does not fit is allocated.
class Scratch {
 public:
  explicit Scratch(Index floats);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  FF_INLINE float* data() const { return data_; }

 private:
  float* data_;
  Index bytes_;
  bool in_arena_;
};

// Asks for huge pages behind a large output that is about to be written in full. Faulting in fresh
// memory 4 KB at a time takes several times longer than computing a softmax on it.
void prepare_output(void* data, Index bytes);

}  // namespace ff::cpu
