// Writes a consumer's sums, straight from its registers. The tensor cores may idle meanwhile, so all that the results
// need but the residual is already in the tile's table.
#pragma once

#include "products/gemm/gemm.cuh"

// Lane 4g+t has `row` of both halves, for vectors 2t and 2t+1 of every STEP-th group. They start with `first_vector`.
template <int GROUPS, int STEP>
struct ResultWriter {
  const Gemv& p;
  const TileTable& table;
  float (&y)[GROUPS][4];
  u32 row, first_vector;
  const u32 vectors = table.vectors;

  // Calls visit(vector, the first half's value, the second's), for the vectors that the pass has and some padding.
  template <class Visit>
  DEVICE void for_own_vectors(Visit visit) const {
#pragma unroll
    for (int n = 0; n < GROUPS; n++) {
      if (8 * STEP * n % 32 == 0 && 8 * STEP * n >= vectors) break;
#pragma unroll
      for (int i = 0; i < 2; i++) visit(first_vector + 8 * STEP * n + i, y[n][i], y[n][2 + i]);
    }
  }

  template <class Element>
  DEVICE void write_gated() const {
    const float4 terms = table.row_terms[row];
    const i64 offset = row * p.out.step;
    for_own_vectors([&](u32 vector, float gate, float up) {
      const float unit = table.units[vector];
      const Element result = activated_gate(p.activation, gate * unit * terms.x) * (up * unit * terms.y);
      if (u8* out = table.out[vector]) store_global(out + offset, result);
    });
  }

  // Padding has a residual too, so these loads need no condition and are all in flight together.
  template <class Two>
  DEVICE void add_residuals_in_pairs() const {
    constexpr int AT_ONCE = GROUPS / 2;
#pragma unroll
    for (int first = 0; first < GROUPS; first += AT_ONCE) {
      if (8 * STEP * first >= vectors) break;
      Two loaded[2 * AT_ONCE];
#pragma unroll
      for (int i = 0; i < 2 * AT_ONCE; i++) {
        loaded[i] =
            load_global<Two>(table.residual[first_vector + 8 * STEP * (first + i / 2) + i % 2] + row * sizeof(Two));
      }
#pragma unroll
      for (int i = 0; i < 2 * AT_ONCE; i++) {
        y[first + i / 2][i % 2] += float(loaded[i].x), y[first + i / 2][2 + i % 2] += float(loaded[i].y);
      }
    }
  }

  template <class Two>
  DEVICE void store_in_pairs() const {
    for_own_vectors([&](u32 vector, float even, float odd) {
      const Two results = rounded<Two>(even, odd);
      if (u8* out = table.out[vector]) store_global(out + row * sizeof(Two), results);
    });
  }

  // This is for any strides and alignment. The values rotate through y[0], so that the loop need not be unrolled.
  DEVICE void write_one_by_one(u32 rows) const {
#pragma unroll 1
    for (int n = 0; n < GROUPS; n++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32 vector = first_vector + 8 * STEP * n + i % 2, own = 2 * row + i / 2;
        if (vector >= vectors || own >= rows) continue;
        const u8* residual = table.residual[vector] + own * p.residual.step;
        const float result = p.residual.data ? y[0][i] + load_float(residual, p.residual_type) : y[0][i];
        store_float(table.out[vector] + own * p.out.step, p.out_type, result);
      }
#pragma unroll
      for (int i = 0; i < 4 * (GROUPS - 1); i++) y[i / 4][i % 4] = y[i / 4 + 1][i % 4];
    }
  }

  DEVICE void write() const {
    const u32 rows = p.rows - table.first_row;
    if ((p.gated ? row : 2 * row) >= rows) return;
    if (p.gated) return with_type(p.out_type, [&](auto two) { write_gated<decltype(two.x)>(); });
    const float4 terms = table.row_terms[row];
    for_own_vectors([&](u32 vector, float& even, float& odd) {
      const float unit = table.units[vector];
      even = fmaf(even * unit, terms.x, terms.z), odd = fmaf(odd * unit, terms.y, terms.w);
    });
    if (p.activation == Activation::relu2) {
      for_own_vectors([](u32, float& even, float& odd) { even = relu2(even), odd = relu2(odd); });
    }
    if (!p.wide_results) return write_one_by_one(rows);
    if (p.residual.data) with_type(p.residual_type, [&](auto two) { add_residuals_in_pairs<decltype(two)>(); });
    with_type(p.out_type, [&](auto two) { store_in_pairs<decltype(two)>(); });
  }
};
