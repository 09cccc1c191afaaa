// Adds up the consumers' sums, always in the same order, and writes the results. All threads of a cluster share this.
#pragma once

#include "products/ring/ring.cuh"
#include "wrappers/cluster.cuh"

DEVICE void add(float (&totals)[4], float4 part) {
  totals[0] += part.x, totals[1] += part.y, totals[2] += part.z, totals[3] += part.w;
}

// A thread has four rows of every few vectors. Memory is idle meanwhile, so this is written for a short latency.
struct ResultWriter {
  const Gemv& p;
  const Pass& pass;
  const Ring& ring;
  u32 offset, row;  // These locate its first row, in the thread block and in the matrix.
  u32 first_vector, vector_step;

  DEVICE ResultWriter(const Gemv& p, const Pass& pass, const Ring& ring) : p(p), pass(pass), ring(ring) {
    const u32 turn = ring.thread * 4 / p.cta_rows;
    offset = ring.thread * 4 - turn * p.cta_rows, row = pass.first_row + offset;
    vector_step = p.written_at_once * p.splits;
    first_vector = turn < p.written_at_once && row < p.rows ? turn * p.splits + cluster_rank() : MAX_VECTORS;
  }

  // Adds up the partial sums of all teams and thread blocks, for the four rows that are `down` below this thread's.
  // Vectors past the last repeat the first.
  template <int VECTORS>
  DEVICE void add_sums(float (&totals)[VECTORS][4], u32 first, u32 down) const {
    u32 parts[VECTORS];
#pragma unroll
    for (u32 i = 0, vector = first; i < VECTORS; i++, vector += vector_step) {
      parts[i] = shared_address(ring.sums(0, vector < pass.vectors ? vector : first) + offset + down);
    }
    // Two parts at a time are in flight: those of two thread blocks, or else of two teams.
    const u32 team_bytes = ring.x_rows * ring.sum_pitch() * sizeof(float);
    if (p.splits == 1) {
#pragma unroll 2
      for (u32 team = 0; team < p.teams; team++) {
#pragma unroll
        for (int i = 0; i < VECTORS; i++) {
          add(totals[i], bit_cast<float4>(ld_shared<uint4>(parts[i] + team * team_bytes)));
        }
      }
      return;
    }
#pragma unroll 1
    for (u32 part = 0; part < p.teams * MAX_CLUSTER;) {
      const u32 team = part / MAX_CLUSTER, rank = part % MAX_CLUSTER;
      float4 loaded[2 * VECTORS];
#pragma unroll
      for (int i = 0; i < 2 * VECTORS; i++) {
        const bool wanted = first + i / 2 * vector_step < pass.vectors && rank + i % 2 < p.splits;
        loaded[i] = wanted ? ld_cluster(parts[i / 2] + team * team_bytes, rank + i % 2) : float4{};
      }
#pragma unroll
      for (int i = 0; i < 2 * VECTORS; i++) add(totals[i / 2], loaded[i]);
      part += rank + 2 < p.splits ? 2 : MAX_CLUSTER - rank;
    }
  }

  template <int VECTORS>
  DEVICE void find_products(float (&y)[VECTORS][4], const RowTerms<4>& terms, u32 first) const {
    add_sums(y, first, 0);
    if (p.gated) {
      float up[VECTORS][4] = {};
      add_sums(up, first, ring.half_rows);
#pragma unroll
      for (int n = 0; n < 4 * VECTORS; n++) y[n / 4][n % 4] = terms.gated(p, n % 4, y[n / 4][n % 4], up[n / 4][n % 4]);
    } else {
#pragma unroll
      for (int n = 0; n < 4 * VECTORS; n++) y[n / 4][n % 4] = terms.plain(p, n % 4, y[n / 4][n % 4]);
    }
  }

  DEVICE RowTerms<4> terms_of(u32 vector) const {
    const BatchIndex place = ring.tables.places[vector];
    return {p, place, p.expert_count ? pass.weights : place, min(row, p.rows - 1)};
  }

  DEVICE void wait_for_sums() const {
    if (p.splits > 1) {
      cluster_arrive(), cluster_wait();
    } else {
      __syncthreads();
    }
  }

  // This is the path for p.wide_results, where all vectors have the same RowTerms, and four results are one aligned
  // store.
  template <int VECTORS>
  DEVICE void write_together() const {
    const RowTerms<4> terms = terms_of(0);
    const i64 out_offset = row * p.out.step;
    wait_for_sums();
#pragma unroll 1
    for (u32 first = first_vector; first < pass.vectors; first += VECTORS * vector_step) {
      const auto each = [&](auto work) {
#pragma unroll
        for (u32 i = 0, vector = first; i < VECTORS; i++, vector += vector_step) {
          if (vector < pass.vectors) work(i, vector);
        }
      };
      float4 residuals[VECTORS] = {};
      if (p.residual.data) {
        each([&](int i, u32 vector) {
          residuals[i] = load_floats(p.residual.at(ring.tables.places[vector], row), p.residual_type);
        });
      }
      float y[VECTORS][4] = {};
      find_products(y, terms, first);
      if (p.residual.data) each([&](int i, u32) { add(y[i], residuals[i]); });
      each([&](int i, u32 vector) { store_floats(ring.tables.out[vector] + out_offset, p.out_type, y[i]); });
    }
  }

  DEVICE void write_one_by_one() const {
    wait_for_sums();
#pragma unroll 1
    for (u32 vector = first_vector; vector < pass.vectors; vector += vector_step) {
      float y[1][4] = {};
      if (pass.expert >= 0) {
        find_products(y, terms_of(vector), vector);
      } else {
        y[0][0] = y[0][1] = y[0][2] = y[0][3] = product_without_weights(pass.expert);
      }
      write_results(p, ring.tables.places[vector], row, y[0]);
    }
  }

  template <int WIDTH>
  DEVICE void write() const {
    if (p.wide_results && pass.expert >= 0) {
      write_together<WIDTH == 16 ? 2 : 4>();
    } else {
      write_one_by_one();
    }
    if (p.splits > 1) cluster_arrive_relaxed(), cluster_wait();  // Other thread blocks may still be reading these sums.
  }
};
