// Training one layer of self-attention and feed-forward. It needs Hopper's products.
#pragma once

#include "cuda/kernels.h"

namespace ff::cuda {

// LoRA, which adds `scaling dropout(x) down^T up^T` to a product.
struct Adapter {
  Matrix down, up;  // both absent if there is none
  float scaling;
  Dropout dropout;

  // Whether this has further rows of the last product's `up`, because they are stacked.
  bool continues() const { return up && !down; }
};

// What a Sublayer lacks for training.
struct Extras {
  Adapter adapters[4];  // for its inputs, and then its output
  Dropout within;       // of attention's weights, or of the hidden values
  Dropout after;
};

struct TrainedLayer {
  Layers layers;         // of two sublayers
  const Extras* extras;  // for each sublayer
  Dtype lower;           // of the products
  char* kept;            // from forward to backward, and aligned as any allocation
  Matrix cached[2];      // if given, where the first sublayer's keys and values go
};

struct LayerGradients {
  TrainedLayer forward;
  Matrix of_out, of_x;
  // The sublayers again, with each weight's gradient in its place, or nothing if it is frozen.
  const Sublayer* of_weights;
  const Extras* of_adapters;
  Matrix of_cached[2];  // optional
};

Index kept_bytes(const TrainedLayer& args);
void run(const TrainedLayer& args, Context& context);
void run(const LayerGradients& args, Context& context);

}  // namespace ff::cuda
