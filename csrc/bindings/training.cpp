// The ops of fusedformer.layers.training.
#include "cuda/training.h"

#include "bindings/encoding.h"

namespace ff::bindings {
namespace {

// What forward and backward both take. `key` and `value` are for a cache, and are then not kept.
#define FF_LAYER_PARAMETERS                                                               \
  Tensor x, std::vector<Tensor> weights, OptionalTensor bias, OptionalTensor cos,         \
      OptionalTensor sin, OptionalTensor seeds, OptionalTensor key, OptionalTensor value, \
      Tensor codes, Tensor numbers, std::vector<double> dropouts, OptionalTensor cu_seq,  \
      int64_t longest, bool is_causal, int64_t left, int64_t right, bool is_bfloat16
#define FF_LAYER_SCHEMA                                                                  \
  "(Tensor x, Tensor[] weights, Tensor? bias, Tensor? cos, Tensor? sin, Tensor? seeds, " \
  "Tensor(c!)? key, Tensor(d!)? value, Tensor codes, Tensor numbers, float[] dropouts, " \
  "Tensor? cu_seq, int longest, bool is_causal, int left, int right, bool is_bfloat16, "
#define FF_LAYER(backend)                                                                          \
  Layer(backend, x, weights,                                                                       \
        {pointer_to(bias), pointer_to(cos), pointer_to(sin), window_from(is_causal, left, right)}, \
        seeds, key, value, codes, numbers, dropouts, cu_seq, longest, is_bfloat16)

// There are two `probabilities` for each sublayer, and one of `seeds` for each that is not zero.
class Layer {
 public:
  Layer(Backend& backend, const Tensor& x, const std::vector<Tensor>& weights, const Mask& mask,
        const OptionalTensor& seeds, const OptionalTensor& key, const OptionalTensor& value,
        const Tensor& codes, const Tensor& numbers, const std::vector<double>& probabilities,
        const OptionalTensor& cu_seq, Index longest, bool is_bfloat16) {
    Layers& layers = args.layers = tokens_of(backend, x, cu_seq, longest);
    sublayers_ = decode(weights, codes, numbers, 0, std::ssize(probabilities) / 2, layers);
    Index seed = 0;
    for (const double* p = probabilities.data(); Sublayer& sublayer : sublayers_) {
      if (sublayer.attends()) apply(mask, layers, true, sublayer);
      Dropouts& own = dropouts_.emplace_back();
      for (Dropout* dropout : {&own.within, &own.after}) {
        *dropout = dropout_from(seeds, *p, seed);
        seed += *p++ > 0;
      }
    }
    layers.sublayers = sublayers_.data();
    layers.count = std::ssize(sublayers_);
    args.dropouts = dropouts_.data();
    args.lower = is_bfloat16 ? Dtype::kBFloat16 : Dtype::kFloat16;
    args.cached[0] = like_keys("key", FF_OUTPUT(key));
    args.cached[1] = like_keys("value", FF_OUTPUT(value));
  }

  Matrix like_x(const char* name, const Argument& tensor) const {
    return per_token(name, tensor, args.layers.x.cols, args.layers.x.dtype);
  }
  Matrix like_keys(const char* name, const Argument& tensor) const {
    return per_token(name, tensor, sublayers_[0].inputs[1].weight.rows, args.lower);
  }

  cuda::TrainedLayer args{};

 private:
  using Dropouts = cuda::Dropouts;

  Matrix per_token(const char* name, const Argument& tensor, Index cols, Dtype dtype) const {
    const Matrix found = tensor.matrix(args.layers.x.rows, cols);
    require(!found || (found.dtype == dtype && found.col_stride == 1 &&
                       (found.rows == 1 || found.row_stride == cols) &&
                       reinterpret_cast<std::uintptr_t>(found.data) % 16 == 0),
            name, "must be dense and aligned, and have the layer's dtype");
    return found;
  }

  std::vector<Sublayer> sublayers_;
  std::vector<Dropouts> dropouts_;
};

// Returns what backward needs.
Tensor layer_forward(FF_LAYER_PARAMETERS, Tensor out) {
  Backend backend(x);
  Layer layer = FF_LAYER(backend);
  layer.args.layers.out = layer.like_x("out", FF_OUTPUT(out));
  const Tensor kept = backend.allocate(cuda::kept_bytes(layer.args) / 4);
  layer.args.kept = static_cast<char*>(kept.mutable_data_ptr());
  backend.run(layer.args);
  return kept;
}

// `grads[i]` is for the weight at `places[i]`.
void layer_backward(FF_LAYER_PARAMETERS, Tensor kept, Tensor grad_out, OptionalTensor grad_x,
                    std::vector<Tensor> grads, std::vector<int64_t> places, OptionalTensor grad_key,
                    OptionalTensor grad_value) {
  Backend backend(x);
  Layer layer = FF_LAYER(backend);
  const Matrix memory = FF_INPUT(kept).vector(cuda::kept_bytes(layer.args) / 4);
  require(memory.has_float_rows() && reinterpret_cast<std::uintptr_t>(memory.data) % 16 == 0,
          "kept", "must be what forward returned");
  layer.args.kept = memory.data;

  require(grads.size() == places.size(), "places", "must be as many as grads");
  std::vector<Tensor> replaced = weights;
  for (Index i = 0; i < std::ssize(grads); ++i) {
    require(places[i] >= 0 && places[i] < std::ssize(weights) && grads[i].defined() &&
                grads[i].sizes().equals(weights[places[i]].sizes()),
            "grads", "must have their weights' shapes");
    Argument("grads", &grads[i], Argument::kOutput);
    replaced[places[i]] = grads[i];
  }
  Layers unused = layer.args.layers;
  std::vector<Sublayer> of_weights = decode(replaced, codes, numbers, 0, unused.count, unused);
  for (Index i = 0; i < unused.count; ++i) {
    const auto omit_if_frozen = [](auto& wanted, const auto& given) {
      if (wanted.weight.data == given.weight.data) wanted.weight = {};
      if (wanted.bias.data == given.bias.data) wanted.bias = {};
    };
    const Sublayer& given = layer.args.layers.sublayers[i];
    omit_if_frozen(of_weights[i].norm, given.norm);
    omit_if_frozen(of_weights[i].output, given.output);
    for (int j = 0; j < 3; ++j) omit_if_frozen(of_weights[i].inputs[j], given.inputs[j]);
  }
  backend.run(cuda::LayerGradients{layer.args,
                                   layer.like_x("grad_out", FF_INPUT(grad_out)),
                                   layer.like_x("grad_x", FF_OUTPUT(grad_x)),
                                   of_weights.data(),
                                   {layer.like_keys("grad_key", FF_INPUT(grad_key)),
                                    layer.like_keys("grad_value", FF_INPUT(grad_value))}});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedformer, m) {
  m.def(FF_OP(layer_forward) FF_LAYER_SCHEMA "Tensor(a!) out) -> Tensor");
  m.def(FF_OP(layer_backward) FF_LAYER_SCHEMA
        "Tensor kept, Tensor grad_out, Tensor(a!)? grad_x, Tensor(b!)[] grads, int[] places, "
        "Tensor? grad_key=None, Tensor? grad_value=None) -> ()");
}

// For any device, as the loop for inference is.
STABLE_TORCH_LIBRARY_IMPL(fusedformer, CompositeExplicitAutograd, m) {
  m.impl(FF_OP(layer_forward), TORCH_BOX(&layer_forward));
  m.impl(FF_OP(layer_backward), TORCH_BOX(&layer_backward));
}

}  // namespace ff::bindings
