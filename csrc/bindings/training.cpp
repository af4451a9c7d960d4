// The ops of fusedformer.layers.training.
#include "cuda/training.h"

#include "bindings/encoding.h"

namespace ff::bindings {
namespace {

using torch::headeronly::ScalarType;

// What forward and backward both take. `key` and `value` are for a cache, and are then not kept.
#define FF_LAYER_PARAMETERS                                                                \
  Tensor x, std::vector<Tensor> weights, OptionalTensor bias, OptionalTensor cos,          \
      OptionalTensor sin, OptionalTensor seeds, OptionalTensor key, OptionalTensor value,  \
      Tensor codes, Tensor numbers, Tensor extras, OptionalTensor cu_seq, int64_t longest, \
      bool is_causal, int64_t left, int64_t right, bool is_bfloat16
#define FF_LAYER_SCHEMA                                                                  \
  "(Tensor x, Tensor[] weights, Tensor? bias, Tensor? cos, Tensor? sin, Tensor? seeds, " \
  "Tensor(c!)? key, Tensor(d!)? value, Tensor codes, Tensor numbers, Tensor extras, "    \
  "Tensor? cu_seq, int longest, bool is_causal, int left, int right, bool is_bfloat16, "
#define FF_LAYER(backend)                                                                          \
  Layer(backend, x, {codes, numbers, extras, seeds}, weights,                                      \
        {pointer_to(bias), pointer_to(cos), pointer_to(sin), window_from(is_causal, left, right)}, \
        key, value, cu_seq, longest, is_bfloat16)

constexpr Index kSublayers = 2;

// A row of `extras`.
struct ExtrasCode {
  struct Adapter {
    double down, up, scaling, dropout;  // the first two are places among the weights, or -1
  } adapters[4];
  double within, after;
};

// There is one of `seeds` for each probability that is not zero, in the order of their use.
struct Tables {
  const Tensor &codes, &numbers, &extras;
  const OptionalTensor& seeds;
};

// A layer's description with some tensors in the weights' places.
struct Decoded {
  Decoded(const Tables& tables, const std::vector<Tensor>& weights, Layers& layers, Dtype lower)
      : sublayers(decode(weights, tables.codes, tables.numbers, 0, kSublayers, layers, lower)) {
    const auto* codes =
        rows_of<ExtrasCode>("extras", tables.extras, ScalarType::Double, kSublayers);
    Index seed = 0;
    const auto dropout = [&](double p) {
      return dropout_from(tables.seeds, p, p > 0 ? seed++ : 0);
    };
    const auto matrix = [&](double place) {
      require(place >= 0 && place < std::ssize(weights), "extras",
              "name a weight that is not given");
      return Argument("weights", &weights[Index(place)], Argument::kInput).matrix();
    };
    for (Index i = 0; i < kSublayers; ++i) {
      // An adapter's `up` may have the rows of several stacked products.
      Matrix rest;
      for (int place = 0; place < 4; ++place) {
        const ExtrasCode::Adapter& code = codes[i].adapters[place];
        const Matrix& weight =
            (place < 3 ? sublayers[i].inputs[place] : sublayers[i].output).weight;
        cuda::Adapter& adapter = extras[i].adapters[place];
        require(rest.rows == 0 || (place < 3 && code.down < 0), "adapters", "have too many rows");
        if (place == 3) extras[i].within = dropout(codes[i].within);
        if (code.down >= 0) {
          adapter = {matrix(code.down), {}, float(code.scaling), dropout(code.dropout)};
          rest = matrix(code.up);
          require(weight && adapter.down.cols == weight.cols && adapter.down.rows == rest.cols &&
                      rest.cols > 0 && rest.rows > 0,
                  "adapters", "do not fit their products");
        }
        if (rest.rows == 0) continue;
        require(weight && rest.rows >= weight.rows, "adapters", "have too few rows");
        adapter.up = rest.row_range(0, weight.rows);
        rest = rest.row_range(weight.rows, rest.rows - weight.rows);
      }
      require(rest.rows == 0, "adapters", "have too many rows");
      extras[i].after = dropout(codes[i].after);
    }
  }

  // Leaves what differs from `given`.
  void omit(const Decoded& given) {
    const auto omit_one = [](Matrix& own, const Matrix& other) {
      if (own.data == other.data) own = {};
    };
    const auto omit_pair = [&](auto& own, const auto& other) {
      omit_one(own.weight, other.weight), omit_one(own.bias, other.bias);
    };
    for (Index i = 0; i < kSublayers; ++i) {
      Sublayer& own = sublayers[i];
      const Sublayer& other = given.sublayers[i];
      for (const auto norm : {&Sublayer::norm, &Sublayer::query_norm, &Sublayer::key_norm})
        omit_pair(own.*norm, other.*norm);
      omit_pair(own.output, other.output);
      for (int place = 0; place < 4; ++place) {
        if (place < 3) omit_pair(own.inputs[place], other.inputs[place]);
        omit_one(extras[i].adapters[place].down, given.extras[i].adapters[place].down);
        omit_one(extras[i].adapters[place].up, given.extras[i].adapters[place].up);
      }
    }
  }

  std::vector<Sublayer> sublayers;
  cuda::Extras extras[kSublayers] = {};
};

class Layer {
 public:
  Layer(Backend& backend, const Tensor& x, const Tables& tables, const std::vector<Tensor>& weights,
        const Mask& mask, const OptionalTensor& key, const OptionalTensor& value,
        const OptionalTensor& cu_seq, Index longest, bool is_bfloat16)
      : args{.layers = tokens_of(backend, x, cu_seq, longest),
             .extras = nullptr,
             .lower = is_bfloat16 ? Dtype::kBFloat16 : Dtype::kFloat16,
             .kept = nullptr,
             .cached = {}},
        decoded(tables, weights, args.layers, args.lower) {
    for (Sublayer& sublayer : decoded.sublayers)
      if (sublayer.attends()) apply(mask, args.layers, true, sublayer);
    args.layers.sublayers = decoded.sublayers.data();
    args.layers.count = kSublayers;
    args.extras = decoded.extras;
    args.cached[0] = like_keys("key", FF_OUTPUT(key));
    args.cached[1] = like_keys("value", FF_OUTPUT(value));
  }

  Matrix like_x(const char* name, const Argument& tensor) const {
    return per_token(name, tensor, args.layers.x.cols, args.layers.x.dtype);
  }
  Matrix like_keys(const char* name, const Argument& tensor) const {
    return per_token(name, tensor, decoded.sublayers[0].inputs[1].weight.rows, args.lower);
  }

  cuda::TrainedLayer args;
  Decoded decoded;

 private:
  Matrix per_token(const char* name, const Argument& tensor, Index cols, Dtype dtype) const {
    const Matrix found = tensor.matrix(args.layers.x.rows, cols);
    require(!found || (found.dtype == dtype && found.col_stride == 1 &&
                       (found.rows == 1 || found.row_stride == cols) &&
                       reinterpret_cast<std::uintptr_t>(found.data) % 16 == 0),
            name, "must be dense and aligned, and have the layer's dtype");
    return found;
  }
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
  Decoded wanted({codes, numbers, extras, seeds}, replaced, unused, layer.args.lower);
  wanted.omit(layer.decoded);
  backend.run(cuda::LayerGradients{layer.args,
                                   layer.like_x("grad_out", FF_INPUT(grad_out)),
                                   layer.like_x("grad_x", FF_OUTPUT(grad_x)),
                                   wanted.sublayers.data(),
                                   wanted.extras,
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
