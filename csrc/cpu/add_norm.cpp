// Dropout, residual and LayerNorm or RMSNorm. Memory is read and written once; the passes in
// between run on a strip of rows in L1.
#include "cpu/column_sums.h"
#include "cpu/dropout.h"
#include "cpu/entry_points.h"
#include "cpu/threads.h"

namespace ff::cpu::FF_ISA {
namespace {

Index workers_for_rows(const Matrix& x) {
  return workers_for(x.rows * (60 + 8. * x.cols / kLanes), x.rows);
}

// A weight or bias as floats, plus `offset`; or `fill` if there is none.
Block parameter(const Matrix& given, Index cols, float fill, Block spare, float offset = 0) {
  if (!given) {
    map_block(1, cols, spare, [fill] { return splat(fill); });
    return spare;
  }
  const Block values = view_block(given, spare);
  if (offset == 0) return values;
  map_block(1, cols, spare, [offset](Vec x) { return x + offset; }, values);
  return spare;
}

// Writes each row less its mean (if centred) to `to`, and 1 / sqrt(variance + eps) to `factor`.
// Backward repeats this rather than store two numbers a row: it has to read the row anyway.
void center(Block rows, Index count, Index cols, bool centered, float eps, Block to,
            float* factor) {
  float origin[kMaxStripRows] = {}, mean[kMaxStripRows] = {};
  for (Index r = 0; centered && r < count; ++r) {
    // Measuring from a value between two of the row's makes a constant row exactly zero, and a
    // large mean harmless. The one nearest to zero rounds the others least.
    const float* row = rows[r];
    const float a = row[0], b = row[cols - 1];
    const float first = origin[r] = (a < 0) != (b < 0) ? 0 : (a < 0) == (a < b) ? b : a;
    mean[r] = sum_row(cols, [&](Index c) { return load(row + c) - first; }) / cols;
  }
  for (Index r = 0; r < count; ++r) {
    const float *row = rows[r], first = origin[r], offset = mean[r];
    float* deviations = to[r];
    const float squares = sum_row(cols, [&](Index c) {
      const Vec deviation = (load(row + c) - first) - offset;
      store(deviations + c, deviation);
      return deviation * deviation;
    });
    factor[r] = 1 / __builtin_sqrtf(squares / cols + eps);
  }
}

}  // namespace

void add_norm_forward(const AddNormForward& args) {
  const Index cols = args.x.cols, height = strip_rows(args.x, args.residual);
  if (cols == 0) return;
  const Buffer parameters(2, cols);
  const float* weight =
      parameter(args.weight, cols, 1, parameters.from(0), args.weight_offset).data;
  const float* bias = parameter(args.bias, cols, 0, parameters.from(1)).data;
  const Index workers = workers_for_rows(args.x);
  parallel(workers, [&](Index worker) {
    const Buffer buffer(3 * height, cols);
    const Block work = buffer, spare_x = buffer.from(height), spare = buffer.from(2 * height);
    const Range mine = share(args.x.rows, worker, workers);
    for (Index row = mine.begin; row < mine.end; row += height) {
      const Index rows = min(height, mine.end - row), after = mine.end - row - rows;
      const Matrix out = args.out.row_range(row, rows);
      Block sum = view_block(args.x.row_range(row, rows), spare_x, after);
      if (args.dropout) {
        for (Index r = 0; r < rows; ++r)
          RowDropout(args.dropout, row + r).apply(sum[r], work[r], 0, cols);
        sum = work;
      }
      if (args.residual) {
        const Block residual = view_block(args.residual.row_range(row, rows), spare, after);
        const Block total = result_block(args.sum.row_range(row, rows), work, after);
        map_block(rows, cols, total, [](Vec a, Vec b) { return a + b; }, sum, residual);
        sum = total;
      }
      if (args.sum) write_block(sum, args.sum.row_range(row, rows));
      if (args.sum && args.sum.dtype != Dtype::kFloat32) {
        // Normalise the sum as it was rounded: that is what the caller and backward will see.
        sum = view_block(args.sum.row_range(row, rows), work);
      }

      float factor[kMaxStripRows];
      center(sum, rows, cols, args.centered, args.eps, work, factor);
      const Block result = result_block(out, work, after);
      for (Index r = 0; r < rows; ++r) {
        const float scale = factor[r];
        for (Index c = 0; c < cols; c += kLanes) {
          store(result[r] + c, load(work[r] + c) * scale * load(weight + c) + load(bias + c));
        }
      }
      write_block(result, out);
    }
  });
}

void add_norm_backward(const AddNormBackward& args) {
  const Index cols = args.sum.cols, height = strip_rows(args.sum, args.grad_out, args.grad_sum);
  if (cols == 0) return;
  const Buffer parameters(1, cols);
  const float* weight = parameter(args.weight, cols, 1, parameters).data;
  const Index workers = workers_for_rows(args.sum);
  const ColumnSums grad_weight(args.grad_weight, workers), grad_bias(args.grad_bias, workers);
  parallel(workers, [&](Index worker) {
    const Buffer buffer(2 * height, cols);
    const Block work = buffer, spare = buffer.from(height);
    const Range mine = share(args.sum.rows, worker, workers);
    for (Index row = mine.begin; row < mine.end; row += height) {
      const Index rows = min(height, mine.end - row), after = mine.end - row - rows;
      float factor[kMaxStripRows];
      center(view_block(args.sum.row_range(row, rows), spare, after), rows, cols, args.centered,
             args.eps, work, factor);
      for (Index r = 0; r < rows; ++r) {
        map_block(
            1, cols, work.from(r), [scale = factor[r]](Vec x) { return x * scale; }, work.from(r));
      }
      const Block grad = view_block(args.grad_out.row_range(row, rows), spare, after);
      grad_weight.add(worker, row, rows, [](Vec g, Vec normed) { return g * normed; }, grad, work);
      grad_bias.add(worker, row, rows, [](Vec g) { return g; }, grad);
      if (!args.grad_x && !args.grad_residual) continue;

      // With nothing more to do to it, the gradient goes straight to its place.
      const bool is_final = !args.grad_sum && !args.dropout;
      const Matrix first =
          (args.grad_residual ? args.grad_residual : args.grad_x).row_range(row, rows);
      const Block result = is_final ? result_block(first, work, after) : work;
      for (Index r = 0; r < rows; ++r) {
        const float* normed = work[r];
        const float* g = grad[r];
        const auto weighted = [&](Index c)
                                  FF_LAMBDA { return rounded(load(g + c) * load(weight + c)); };
        const float mean = args.centered ? sum_row(cols, weighted) / cols : 0.f;
        const float along =
            sum_row(cols, [&](Index c) { return weighted(c) * load(normed + c); }) / cols;
        const float scale = factor[r];
        for (Index c = 0; c < cols; c += kLanes) {
          store(result[r] + c, (weighted(c) - mean - load(normed + c) * along) * scale);
        }
      }
      if (args.grad_sum) {
        const Block direct = view_block(args.grad_sum.row_range(row, rows), spare);
        map_block(rows, cols, work, [](Vec a, Vec b) { return a + b; }, work, direct);
      }
      if (args.grad_residual) write_block(result, args.grad_residual.row_range(row, rows));
      if (!args.grad_x) continue;
      for (Index r = 0; args.dropout && r < rows; ++r) {
        RowDropout(args.dropout, row + r).apply(work[r], work[r], 0, cols);
      }
      write_block(result, args.grad_x.row_range(row, rows));
    }
  });
  grad_weight.write();
  grad_bias.write();
}

}  // namespace ff::cpu::FF_ISA
