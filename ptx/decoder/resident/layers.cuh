// The products of the resident kernel. Four groups of four warps take the ring's boxes in turn, and each warp a tile.
#pragma once

#include "decoder/reduce.cuh"
#include "decoder/resident/worker.cuh"
#include "products/epilogue.cuh"
#include "products/tile.cuh"
#include "products/vector.cuh"

constexpr int TILE_X_BYTES = 2 * TILE_COLUMNS;

__shared__ __align__(16) float squares_of_warps[WARPS];

class Product {
  Worker& worker;
  const Layer& layer;
  const int bands = layer.own_bands(), terms = layer.terms, tiles = layer.tiles, boxes = layer.boxes;
  const u32 warp = __shfl_sync(ALL_LANES, fresh_thread_x() / 32, 0), lane = fresh_thread_x() % 32;
  const int x_tiles = tiles * (layer.is_summed() ? terms : 1);
  const int parts = BOX_TILES * min(boxes, GROUPS);  // warps that have some of a band

  // Scratch memory has x as float16, the sums [band of weights][part][row], and the unit of each tile of x.
  u8* const x = worker.scratch();
  float* const sums = reinterpret_cast<float*>(x + x_tiles * TILE_X_BYTES);
  float* const units = sums + bands * terms * parts * BAND_ROWS;

  // Each tile is scaled to fit float16. Its unit undoes that, and has any top-k weight and global scale too.
  DEVICE void receive_x() {
    constexpr int BATCH = 4;
    float squares = 0;
#pragma unroll 1
    for (int first = warp; first < x_tiles; first += BATCH * WARPS) {
      u32 octets[BATCH], own_squares[BATCH];
      float factors[BATCH];
      bool is_wanted[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const u32 tile = first + i * WARPS, slot = layer.is_summed() ? tile / tiles : 0;
        const u32 in_row = (tile - slot * tiles) * 32 + lane;
        octets[i] = slot * (layer.columns / 8) + in_row, is_wanted[i] = tile < x_tiles && 8 * in_row < layer.columns;
        factors[i] = 1;
        if (layer.is_summed() && tile < x_tiles) {
          factors[i] = topk_weights[slot] * layer.scale[0].at({u32(chosen_experts[slot]), 0}, 0);
        }
      }
      uint4 raw[BATCH];
      const uint4* values = layer.x;
      const u32* x_squares = layer.x_squares;
      worker.handoff.receive([&] {
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
          raw[i] = worker.handoff.read(values + octets[i], is_wanted[i]);
          own_squares[i] = worker.handoff.read(x_squares + octets[i], is_wanted[i] && x_squares);
        }
      });
      __syncwarp();
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const int tile = first + i * WARPS;
        if (tile >= x_tiles) break;
        const RawOctet<nv_bfloat16> octet[1] = {bit_cast<RawOctet<nv_bfloat16>>(raw[i])};
        const auto piece = normalize<WHOLE_WARP>(octet);
        store(x + tile * TILE_X_BYTES + 16 * lane, bit_cast<uint4>(piece.terms[0][0]));
        if (lane == 0) units[tile] = piece.unit * factors[i];
        squares += bit_cast<float>(own_squares[i]);
      }
    }
    bar_sync(0, THREADS);
    squares = across_lanes(squares, Sum{});
    if (lane == 0) squares_of_warps[warp] = squares;
  }

  // This lane's blocks, as tile.cuh lays them out, through the swizzles.
  DEVICE void take_tile(Blocks<Nvfp4> (&w)[2]) {
    const u32 g = lane / 4, t = lane % 4, tile = warp % BOX_TILES;
    const u32 codes = worker.cursor.slot() + tile * TILE_BYTES + 128 * g + 16 * (2 * t ^ g);
    const u32 scales = worker.cursor.slot() + SCALES_OFFSET + 64 * g + 16 * (tile ^ g / 2) + 4 * t;
    wait_or_trap(worker.cursor.is_full(), worker.cursor.lap);
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const uint4 halves[2] = {ld_shared<uint4>(codes + 1024 * row), ld_shared<uint4>((codes ^ 16) + 1024 * row)};
      memcpy(w[row].codes, halves, sizeof halves);
      w[row].scales = ld_shared<u32>(scales + 512 * row);
    }
    // An arrival can overtake a load, and the next copy would overwrite what it was to read. So the arrival's address
    // depends on every load, by way of a zero that the compiler cannot see.
    u32 zero = opaque(0);
#pragma unroll
    for (const auto& row : w) zero &= row.codes[0] & row.codes[4] & row.scales;
    __syncwarp();
    if (lane == 0) mbarrier_arrive(worker.cursor.is_free() + zero);
  }

  DEVICE void multiply() {
    const u32 g = lane / 4, t = lane % 4, own_x = shared_address(x) + own_x_offset<Nvfp4>(g, t, 0);
    uint4 own[1][2] = {};
    int& box = worker.cursor.box;
    int first_x_tile = 0;  // which moves on only from one summed expert to the next
#pragma unroll 1
    for (int band = 0; band < bands * terms; band++, box -= boxes) {
      if (box < boxes) {
        float* rows = sums + (band * parts + box * BOX_TILES + warp % BOX_TILES) * BAND_ROWS;
        float upper = 0, lower = 0;
#pragma unroll 1
        do {
          Blocks<Nvfp4> w[2];
          take_tile(w);
          if (const int tile = box * BOX_TILES + warp % BOX_TILES; tile < tiles) {
            const u32 address = own_x + (first_x_tile + tile) * TILE_X_BYTES;
            float products[2] = {};
#pragma unroll
            for (int first = 0; first < LANE_BLOCKS; first += 2) {
              if (t == g / 2) own[0][0] = ld_shared<uint4>(address + 32 * first);
              if (t == g / 2) own[0][1] = ld_shared<uint4>(address + 32 * first + 16);
              multiply_two_blocks(products, w, first, own);
            }
            upper += products[0] * units[first_x_tile + tile], lower += products[1] * units[first_x_tile + tile];
          }
          worker.cursor.advance(worker.p);
        } while (box < boxes);
        float total = (t % 2 ? lower : upper) + __shfl_xor_sync(ALL_LANES, t % 2 ? upper : lower, 1);
        total += __shfl_xor_sync(ALL_LANES, total, 2);
        if (t < 2) rows[8 * t + g] = total;
      }
      first_x_tile = first_x_tile + tiles == x_tiles ? 0 : first_x_tile + tiles;
    }
    bar_sync(0, THREADS);
  }

  // Of this thread's row, over `count` bands of weights.
  DEVICE float sum_of(int first_term, int count) const {
    const int band = fresh_thread_x() / BAND_ROWS * terms + first_term;
    const float* own = sums + band * parts * BAND_ROWS + fresh_thread_x() % BAND_ROWS;
    float sum = 0;
#pragma unroll 4
    for (int box = 0; box < count * parts / BOX_TILES; box++, own += BOX_TILES * BAND_ROWS) {
      sum += (own[0] + own[BAND_ROWS]) + (own[2 * BAND_ROWS] + own[3 * BAND_ROWS]);
    }
    return sum * Blocks<Nvfp4>::UNIT;
  }

  DEVICE float norm() const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < WARPS; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(squares_of_warps + i);
      squares += (four.x + four.y) + (four.z + four.w);
    }
    return inverse_rms(squares, layer.columns, layer.epsilon);
  }

  // Two neighbouring threads' values.
  DEVICE void send_pair(u32 index, float value, u32 lanes) const {
    const u32 word = bit_cast<u32>(__floats2bfloat162_rn(value, __shfl_xor_sync(lanes, value, 1)));
    if (index % 2 == 0) worker.handoff.send(layer.out + index / 2, word);
  }

 public:
  DEVICE Product(Worker& worker, const Layer& layer) : worker(worker), layer(layer) {}

  // A thread finishes one row. What it needs for that is asked for first, since it may have to come from DRAM.
  DEVICE void run(int phase) {
    if (bands <= 0) return;
    const auto [slot, first_row] = layer.place(fresh_thread_x() / BAND_ROWS);
    const u32 row = first_row + fresh_thread_x() % BAND_ROWS, index = layer.first_band() * BAND_ROWS + fresh_thread_x();
    const bool has_row = fresh_thread_x() < bands * BAND_ROWS && row < layer.rows;
    float scale = 1, up_scale = 1, gain = 1, bias = 0, residual = 0;
    if (has_row) {
      const Batch expert = {layer.is_gated() && layer.has_experts ? u32(chosen_experts[slot]) : 0, 0};
      if (!layer.is_summed()) scale = layer.scale[0].at(expert, row);
      if (layer.is_gated()) up_scale = layer.scale[1].at(expert, row);
      if (layer.gain) gain = layer.gain[row];
      if (layer.bias) bias = layer.bias[row];
      if (layer.kind == Kind::residual) residual = worker.p.residual[row];
    }

    receive_x();
    worker.mark(phase, 1);
    if (fresh_thread_x() == 0) atomicExch(&multiplied_phase, phase);
    multiply();
    worker.mark(phase, 2);
    const u32 lanes = __ballot_sync(ALL_LANES, has_row);
    if (!has_row) return;
    if (layer.kind == Kind::plain) {
      worker.handoff.send(layer.out + index, bit_cast<u32>(sum_of(0, 1) * norm() * scale + bias));
    } else if (layer.kind == Kind::gated) {
      const float factor = norm();
      send_pair(index, silu(sum_of(0, 1) * factor * scale) * (sum_of(1, 1) * factor * up_scale), lanes);
    } else {
      worker.p.residual[index] = residual += sum_of(0, terms) * scale + bias;
      if (!layer.gain) return;
      send_pair(index, residual * gain, lanes);
      float squares = residual * residual;
#pragma unroll
      for (int bit = 1; bit < 8; bit *= 2) squares += __shfl_xor_sync(lanes, squares, bit);
      if (index % 8 == 0) worker.handoff.send(layer.out_squares + index / 8, bit_cast<u32>(squares));
    }
  }
};
