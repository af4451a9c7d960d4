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

  static FF_DEVICE QueryTerms without_delta(const Attention& args, const Head& head, int query) {
    if (query >= head.queries.count) return {};
    const Matrix stats = head.per_query(args.stats);
    const float largest = *reinterpret_cast<const float*>(stats.at(query, 0)),
                total = *reinterpret_cast<const float*>(stats.at(query, 1));
    // For a lone key dP - delta is zero, but would be left with the rounding of two different sums.
    return {shift_for(largest), normalizer(total), total <= 1 ? 0 : normalizer(total), 0};
  }

  // These two are for all of the quad that shares the query. Each lane has a part of delta.
  FF_DEVICE void complete(float part) { delta = quad_sum(part) * grad_factor; }
  FF_DEVICE void store(QueryTerms* all, const Attention& args, const Head& head, int query) const {
    if (threadIdx.x % 4 == 0 && query < head.queries.count) all[head.flat(args, query)] = *this;
  }

  // dS, from the exponential of a score and from dP.
  FF_DEVICE float gradient(float weight, float grad) const {
    return weight * fmaf(grad, grad_factor, -delta);
  }
};

// Of a tile whose rows are keys. Turns dP into dS, and the products into P after dropout.
template <class B, class TermsOf>
FF_DEVICE void differentiate_by_keys(const Attention& args, const Scorer<B, true>& scorer,
                                     typename B::Scores& weights, typename B::Scores& grads,
                                     TermsOf terms_of) {
  const Exponential exp(args);
  scorer.finish(weights);
  scorer.each_with_dropout([&](int r, int c, float kept) {
    const QueryTerms terms = terms_of(B::Scores::col(c));
    const float weight = exp(weights(r, c), terms.shift);
    grads(r, c) = terms.gradient(weight, grads(r, c) * kept);
    weights(r, c) = weight * terms.factor * kept;
  });
}

// Stores `terms`, and the gradients of the queries and the bias where they are wanted.
void run_queries(const AttentionBackward& args, QueryTerms* terms, Context& context);

namespace hopper {
// Both kernels.
void run(const AttentionBackward& args, QueryTerms* terms, Context& context);
}  // namespace hopper

}  // namespace ff::cuda
