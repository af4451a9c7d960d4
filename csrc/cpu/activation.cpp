#include "cpu/activation.h"

#include "cpu/column_sums.h"
#include "cpu/dropout.h"
#include "cpu/entry_points.h"
#include "cpu/functions.h"
#include "cpu/threads.h"

namespace ff::cpu::FF_ISA {
namespace {

constexpr auto kPlus = [](Vec a, Vec b) FF_LAMBDA { return a + b; };
constexpr auto kTimes = [](Vec a, Vec b) FF_LAMBDA { return a * b; };

Index workers_for_elements(const Matrix& x) {
  return workers_for(20. * x.rows * x.cols / kLanes, x.rows);
}

}  // namespace

void finish(const Epilogue& epilogue, Block values, Index row, Index col, Index rows, Index cols,
            Block spare) {
  const auto part = [&](const Matrix& whole) { return whole.block(row, col, rows, cols); };
  const Matrix out = part(epilogue.out);
  // The last step writes straight to the output where it can.
  const bool activates = epilogue.activation != Activation::kNone;
  int steps_left =
      !!epilogue.bias + activates + !!epilogue.gate + !!epilogue.dropout + !!epilogue.residual;
  const auto step = [&](auto compute) FF_LAMBDA {
    const Block to = --steps_left == 0 ? result_block(out, values) : values;
    compute(to);
    values = to;
  };

  if (epilogue.bias) {
    const Block bias = view_block(part(epilogue.bias), spare);
    step([&](Block to) { map_block(rows, cols, to, kPlus, values, bias); });
  }
  if (epilogue.pre_activation) write_block(values, part(epilogue.pre_activation));
  if (activates) {
    step([&](Block to) {
      with_activation(epilogue.activation, [&]<Activation A>() {
        map_block(rows, cols, to, [](Vec x) FF_LAMBDA { return activate<A>(x).value; }, values);
      });
    });
  }
  if (epilogue.gate) {
    const Block gate = view_block(part(epilogue.gate), spare);
    step([&](Block to) { map_block(rows, cols, to, kTimes, values, gate); });
  }
  if (epilogue.dropout) {
    step([&](Block to) {
      for (Index r = 0; r < rows; ++r) {
        RowDropout(epilogue.dropout, epilogue.first_row + row + r)
            .apply(values[r], to[r], col, cols);
      }
    });
  }
  if (epilogue.residual) {
    const Block residual = view_block(part(epilogue.residual), spare);
    step([&](Block to) { map_block(rows, cols, to, kPlus, values, residual); });
  }
  write_block(values, out);
}

void activation_forward(const ActivationForward& args) {
  const Matrix& x = args.x;
  const Index workers = workers_for_elements(x), height = strip_rows(x.cols);
  parallel(workers, [&](Index worker) {
    const Buffer buffer(2 * height, x.cols);
    const Range mine = share(x.rows, worker, workers);
    for (Index row = mine.begin; row < mine.end; row += height) {
      const Index rows = min(height, mine.end - row);
      read_block(x.row_range(row, rows), buffer);
      finish(args.epilogue, buffer, row, 0, rows, x.cols, buffer.from(height));
    }
  });
}

void activation_backward(const ActivationBackward& args) {
  const Index cols = args.grad_out.cols, height = strip_rows(args.grad_out);
  const Index workers = workers_for_elements(args.grad_out);
  const ColumnSums grad_bias(args.grad_bias, workers);
  parallel(workers, [&](Index worker) {
    const Buffer buffer(4 * height, cols);
    const Range mine = share(args.grad_out.rows, worker, workers);
    for (Index row = mine.begin; row < mine.end; row += height) {
      const Index rows = min(height, mine.end - row);
      const auto part = [&](const Matrix& whole) { return whole.row_range(row, rows); };
      const Block grad = result_block(part(args.grad_pre), buffer);
      const Block out = result_block(part(args.out), buffer.from(height));
      const Block pre = view_block(part(args.pre_activation), buffer.from(2 * height));
      const Block gate = buffer.from(3 * height);  // and then its gradient
      read_block(part(args.grad_out), grad);
      if (args.gate) read_block(part(args.gate), gate);

      with_activation(args.activation, [&]<Activation A>() {
        const bool drops = !!args.dropout, gated = !!args.gate;
        for (Index r = 0; r < rows; ++r) {
          const RowDropout dropout(args.dropout, row + r);
          for (Index c = 0; c < cols; c += kLanes) {
            const Activated activated = activate<A>(load(pre[r] + c));
            const Vec g = load(grad[r] + c);
            Vec factor = drops ? dropout(c) : splat(1);
            if (gated) {
              const Vec gate_value = load(gate[r] + c);
              store(gate[r] + c, g * factor * activated.value);
              factor *= gate_value;
            }
            store(grad[r] + c, g * factor * activated.slope);
            store(out[r] + c, activated.value * factor);
          }
        }
      });
      grad_bias.add(worker, row, rows, [](Vec g) { return g; }, grad);
      write_block(grad, part(args.grad_pre));
      if (args.grad_gate) write_block(gate, part(args.grad_gate));
      if (args.out) write_block(out, part(args.out));
    }
  });
  grad_bias.write();
}

void sum_columns(const Matrix& x, const Matrix& out) {
  const Index workers = workers_for_elements(x), height = strip_rows(x);
  const ColumnSums sums(out, workers);
  parallel(workers, [&](Index worker) {
    const Buffer buffer(height, x.cols);
    const Range mine = share(x.rows, worker, workers);
    for (Index row = mine.begin; row < mine.end; row += height) {
      const Index rows = min(height, mine.end - row);
      sums.add(
          worker, row, rows, [](Vec g) { return g; }, view_block(x.row_range(row, rows), buffer));
    }
  });
  sums.write();
}

}  // namespace ff::cpu::FF_ISA
