// Flash attention's forward on wgmma and TMA, without a bias.
#include <algorithm>

#include "cuda/hopper/bands.cuh"
#include "cuda/running_softmax.cuh"

namespace ff::cuda::hopper {
namespace {

enum { kQuery, kKeyAndValue };

template <class T, int kWidth, int kStep>
class Forward {
 public:
  using B = Banding<T, kWidth, kStep>;
  using Band = typename B::BandTile;
  using Slot = typename B::StepTile;
  using Bands = Ring<Band, 2 * B::kGroups>;
  using Steps = Ring<Slot, ((kWidth == 64 ? 160 : 128) << 10) / sizeof(Slot)>;
  static constexpr int kSlotsInStep = 2;  // its keys, and then its values

  struct Parameters {
    Source sources[3];
    Attention args;
    Schedule schedule;
  };

  static void launch(const Attention& args, const Context& context) {
    launch_attention<Forward>(
        {{Source::per_query(args.query, args, kBand), Source::per_key(args.key, args, kStep),
          Source::per_key(args.value, args, kStep)},
         args,
         {}},
        context);
  }

  static FF_DEVICE void load_band(const Parameters& parameters, Band& band, Barrier& filled,
                                  const Head& head, int first) {
    parameters.sources[kQuery].copy_queries(band, filled, head, first);
  }
  static FF_DEVICE void load_step(const Parameters& parameters, Slot& slot, Barrier& filled,
                                  const Head& head, int first, int which) {
    parameters.sources[kKeyAndValue + which].copy_keys(slot, filled, head, first);
  }

  FF_DEVICE Forward(const Parameters& parameters, Band& queries, const Head&, int first_query)
      : args_(parameters.args), queries_(queries), first_query_(first_query), softmax_(args_) {}

  FF_DEVICE void begin() {}

  // The tensor cores gather one step's values while the next step's exponentials are taken.
  FF_DEVICE void take_steps(Cursor<Steps>& cursor, const Head head, int first_key, int steps) {
    using Place = typename Steps::Place;
    Steps& ring = cursor.ring;
    typename B::Scores scores;
    Weights<T, kStep> weights;
    const auto start_scores = [&](Place keys) {
      ring.wait_until_filled(keys);
      start_group_scores(scores, queries_, ring[keys]);
    };
    // Also waits for that step's values. Without a loop after them, ptxas would put off the
    // exponentials until the gathering has ended.
    const auto weigh = [&](Place keys) {
      pin(scores.blocks[0]);
      ring.release(keys);
      softmax_.weigh(scores, Scorer<B, false>(args_, head, first_query_, first_key, nullptr));
      pin(scores.blocks[0]);
      first_key += kStep;
      const Place values = cursor.next();
      ring.wait_until_filled(values);
      return values;
    };
    const auto finish_gathering = [&](Place values) {
      wait_for_products<0>();
      pin(gathered_.blocks[0]);
      ring.release(values);
    };

    const Place first = cursor.next();
    start_scores(first);
    wait_for_products<0>();
    Place values = weigh(first);
    weights = Weights<T, kStep>(scores);
    FF_ROLLED
    while (--steps > 0) {
      const Place keys = cursor.next(), gathering = values;
      start_scores(keys);
      start_group_gathering(gathered_, weights, ring[gathering]);
      wait_for_products<1>();
      values = weigh(keys);
      finish_gathering(gathering);
      softmax_.rescale(gathered_);
      weights = Weights<T, kStep>(scores);
    }
    start_group_gathering(gathered_, weights, ring[values]);
    finish_gathering(values);
  }

  FF_DEVICE void store(const Head& head) {
    softmax_.store(gathered_, queries_, args_, head, first_query_);
  }

 private:
  const Attention& args_;
  Band& queries_;
  const int first_query_;
  RunningSoftmax<B> softmax_;
  typename B::Result gathered_;
};

}  // namespace

bool takes(const Attention& args) {
  return args.query.first.dtype != Dtype::kFloat32 && scales_late(args) &&
         longest_query(args) > 1 && args.max_keys > 0 && suits_tma(args.query) &&
         suits_tma(args.key) && suits_tma(args.value);
}

void run(const Attention& args, Context& context) {
  // Where a band sees few keys, a long step would mostly be masked.
  const Window& window = args.window;
  const bool sees_few =
      tokens_in(args.key) <= 64 * args.sequences ||
      (window.left >= 0 && window.left < 256 && (window.right >= 0 || window.is_causal));
  with_head_type(args, [&]<class T, int kWidth>() {
    if constexpr (sizeof(T) == 2) {
      constexpr int kPadded = std::max(kWidth, 64);
      sees_few || args.dropout ? Forward<T, kPadded, 64>::launch(args, context)
                               : Forward<T, kPadded, 128>::launch(args, context);
    }
  });
}

}  // namespace ff::cuda::hopper
