// The products of a layer that trains, with their casts and their adapters.
#pragma once

#include <vector>

#include "cuda/training.h"

namespace ff::cuda {

// Hands out dense matrices, one after another.
class Arena {
 public:
  explicit Arena(char* start) : start_(start) {}

  Matrix take(Index rows, Index cols, Dtype dtype) {
    // Without a start it only counts.
    const Matrix taken{start_ ? start_ + bytes_ : nullptr, dtype, rows, cols, cols, 1};
    bytes_ += round_up(rows * cols * size_of(dtype), 256);
    return taken;
  }
  Index bytes() const { return bytes_; }

 private:
  char* start_;
  Index bytes_ = 0;
};

// Zeros make up a rank that TMA could not read.
inline Index padded_rank(const Adapter& adapter) { return round_up(adapter.up.cols, 8); }

struct TrainedProduct {
  Dense dense;
  Adapter adapter;
  Matrix low;  // scaling dropout(x) down^T, which is kept for backward
  // Only in backward.
  Dense wanted = {};
  Adapter wanted_of_adapter = {};
  Matrix grad = {}, of_low = {};
};

// Products that share their input.
using Siblings = std::span<TrainedProduct>;

class TrainedProducts {
 public:
  // Puts casts to `lower` in the weights' places. Casting again for backward takes less than
  // keeping the casts would cost in memory.
  TrainedProducts(std::span<TrainedProduct> all, Dtype lower, Context& context);

  // Fills `low`, and so comes before `multiply`.
  void reduce(const Matrix& x, Siblings siblings);
  void multiply(const Matrix& x, Siblings siblings, std::initializer_list<Epilogue> epilogues);

  // From each one's `grad`. Gives `of_x = residual + ...`, if that is wanted.
  void go_back(Siblings siblings, Matrix residual, const Matrix& of_x);
  // Afterwards, for the launches that compute all the weights' gradients.
  void note(const Matrix& x, Siblings siblings);
  void finish_gradients();

 private:
  Matrix dropped(const Matrix& x, const Dropout& dropout);
  void note_for_adapter(const Matrix& x, const Matrix& weight, const Matrix& grad,
                        const Matrix& wanted, float factor);

  Dtype lower_;
  Context& context_;
  std::vector<ProductBackward> noted_;
  std::vector<Cast> of_gradients_;
};

}  // namespace ff::cuda
