// Training one layer of self-attention and feed-forward. It needs Hopper's products.
#pragma once

#include "cuda/kernels.h"

namespace ff::cuda {

struct Dropouts {
  Dropout within;  // of attention's weights, or of the hidden values
  Dropout after;
};

struct TrainedLayer {
  Layers layers;
  const Dropouts* dropouts;  // for each sublayer
  Dtype lower;               // of the products
  char* kept;                // from forward to backward, and aligned as any allocation
  Matrix cached[2];          // if given, where the first sublayer's keys and values go
};

struct LayerGradients {
  TrainedLayer forward;
  Matrix of_out, of_x;
  // The sublayers again, with each weight's gradient in its place, or nothing if it is frozen.
  const Sublayer* of_weights;
  Matrix of_cached[2];  // optional
};

Index kept_bytes(const TrainedLayer& args);
void run(const TrainedLayer& args, Context& context);
void run(const LayerGradients& args, Context& context);

}  // namespace ff::cuda
