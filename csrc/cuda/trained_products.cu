#include "cuda/trained_products.h"

namespace ff::cuda {

TrainedProducts::TrainedProducts(std::span<TrainedProduct> all, Dtype lower, Context& context)
    : lower_(lower), context_(context) {
  // Calls body(matrix, rows, columns, is transposed, factor) for each that has to be cast.
  const auto each_cast = [&](auto body) {
    for (auto& [dense, adapter, low, wanted, wanted_of_adapter, grad, of_low] : all) {
      const bool is_transposed = dense.weight.col_stride != 1;
      for (Matrix* m : {&dense.weight, &dense.bias})
        if (*m && m->dtype != lower) body(*m, m->rows, m->cols, m->col_stride != 1, 1.f);
      if (adapter.down) body(adapter.down, low.cols, adapter.down.cols, false, adapter.scaling);
      if (adapter.up) body(adapter.up, adapter.up.rows, low.cols, is_transposed, 1.f);
    }
  };
  Arena sizes(nullptr);
  each_cast([&](Matrix&, Index rows, Index cols, bool, float) { sizes.take(rows, cols, lower); });
  if (sizes.bytes() == 0) return;
  Arena arena(reinterpret_cast<char*>(context.scratch(sizes.bytes() / 4)));
  std::vector<Cast> casts;
  each_cast([&](Matrix& m, Index rows, Index cols, bool is_transposed, float factor) {
    Matrix to =
        is_transposed ? arena.take(cols, rows, lower).transposed() : arena.take(rows, cols, lower);
    if (rows == 1) to.row_stride = 0;  // as a bias has it
    casts.push_back({m, to, factor});
    m = to;
  });
  run(casts, context);
}

Matrix TrainedProducts::dropped(const Matrix& x, const Dropout& dropout) {
  if (!dropout) return x;
  const Matrix out = fresh_matrix(x.rows, x.cols, lower_, context_);
  run(ActivationForward{x, {.out = out, .dropout = dropout}}, context_);
  return out;
}

void TrainedProducts::reduce(const Matrix& x, Siblings siblings) {
  for (const TrainedProduct& product : siblings) {
    const Adapter& adapter = product.adapter;
    if (!adapter.down) continue;
    const Projection projection{adapter.down, {product.low}};
    run(Linear{dropped(x, adapter.dropout), &projection, 1}, context_);
  }
}

void TrainedProducts::multiply(const Matrix& x, Siblings siblings,
                               std::initializer_list<Epilogue> epilogues) {
  Projection plain[Linear::kMostProjections];
  int count = 0;
  for (const Epilogue* given = epilogues.begin(); const TrainedProduct& product : siblings) {
    Epilogue epilogue = *given++;
    epilogue.bias = product.dense.bias;
    if (product.adapter.up) {
      const Term terms[] = {{x, product.dense.weight}, {product.low, product.adapter.up}};
      run(SumOfProducts{terms, epilogue}, context_);
    } else {
      plain[count++] = {product.dense.weight, epilogue};
    }
  }
  if (count > 0) run(Linear{x, plain, count}, context_);
}

void TrainedProducts::go_back(Siblings siblings, Matrix residual, const Matrix& of_x) {
  std::vector<Term> terms;
  for (auto first = siblings.begin(); first != siblings.end(); ++first) {
    const Adapter& adapter = first->adapter;
    if (!adapter.down) continue;
    terms = {{first->grad, adapter.up.transposed()}};
    for (auto next = first + 1; next != siblings.end() && next->adapter.continues(); ++next)
      terms.push_back({next->grad, next->adapter.up.transposed()});
    first->of_low = fresh_matrix(first->low.rows, first->low.cols, lower_, context_);
    run(SumOfProducts{terms, {first->of_low}}, context_);
    if (!of_x) continue;
    const Term term{first->of_low, adapter.down.transposed()};
    run(SumOfProducts{{&term, 1}, {.out = of_x, .dropout = adapter.dropout, .residual = residual}},
        context_);
    residual = of_x;
  }
  if (!of_x) return;
  terms.clear();
  for (const TrainedProduct& product : siblings)
    terms.push_back({product.grad, product.dense.weight.transposed()});
  run(SumOfProducts{terms, {.out = of_x, .residual = residual}}, context_);
}

void TrainedProducts::note(const Matrix& x, Siblings siblings) {
  for (const auto& [dense, adapter, low, wanted, of_adapter, grad, of_low] : siblings) {
    if (wanted.weight || wanted.bias)
      noted_.push_back({x, dense.weight, grad, wanted.weight, wanted.bias});
    if (of_adapter.up) note_for_adapter(low, adapter.up, grad, of_adapter.up, 1);
    if (of_adapter.down) {
      note_for_adapter(dropped(x, adapter.dropout), adapter.down, of_low, of_adapter.down,
                       adapter.scaling);
    }
  }
}

void TrainedProducts::note_for_adapter(const Matrix& x, const Matrix& weight, const Matrix& grad,
                                       const Matrix& wanted, float factor) {
  const Matrix padded = fresh_matrix(weight.rows, weight.cols, Dtype::kFloat32, context_);
  noted_.push_back({x, weight, grad, padded, {}});
  of_gradients_.push_back({padded.block(0, 0, wanted.rows, wanted.cols), wanted, factor});
}

void TrainedProducts::finish_gradients() {
  const Index count = std::ssize(noted_);
  for (Index first = 0; first < count; first += WeightGradients::kMostProducts) {
    const Index some = min(count - first, WeightGradients::kMostProducts);
    run(WeightGradients{std::span(noted_).subspan(first, some)}, context_);
  }
  run(of_gradients_, context_);
}

}  // namespace ff::cuda
