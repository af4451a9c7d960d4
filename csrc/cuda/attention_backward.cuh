// Flash attention's backward. With P the probabilities, and delta each query's sum of P dP:
//
//     dV = P^T dO    dP = dO V^T    dS = P (dP - delta)    dQ = dS K    dK = dS^T Q
//
// Queries and keys each have a kernel that recomputes P. Every result then has one writer, so there
// are no atomics and the bits repeat.
#pragma once

#include "cuda/attention.cuh"

namespace ff::cuda {

// A thread holds kWidth sums for keys and values, and kStep for P and dP. Float32 tiles are twice
// the size, so their steps shrink to fit the 99 KB that every card has.
template <class T, int kWidth>
using Backward = std::conditional_t<std::is_same_v<T, float>, Blocking<T, kWidth, 4, 1024 / kWidth>,
                                    Blocking<T, kWidth, 4, kWidth <= 64 ? 64 : 32>>;

// What the queries' kernel leaves for the keys' kernel, for each query.
struct alignas(16) QueryTerms {
  float shift;        // to subtract from its scores
  float factor;       // to multiply their exponentials by, for P
  float grad_factor;  // the same, for dS
  float delta;        // times grad_factor, once it is complete

  // dS, from the exponential of a score and from dP.
  FF_DEVICE float gradient(float weight, float grad) const {
    return weight * fmaf(grad, grad_factor, -delta);
  }
};

// Stores `terms`, and the gradients of the queries and the bias where they are wanted.
void run_queries(const AttentionBackward& args, QueryTerms* terms, Context& context);

}  // namespace ff::cuda
