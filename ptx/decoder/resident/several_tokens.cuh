// A layer's sums for up to eight tokens, which are a tensor core's eight columns.
//
// So many vectors would leave no room for the ring. Instead every warp takes 32 bytes from each row of every box, and
// polls just those columns of x, straight into its registers. Lane 4g+t has token g, and rows g and g + 8.
//
//              box 0             box 1                   box 5
//           +--+--+-----+--+  +--+--+-----+--+       +--+--+-----+--+
//   band 0  |w0|w1| ... |15|  |w0|w1| ... |15|  ...  |w0|w1| ... |15|    and then the warps' sums are added up
//   band 1  |w0|w1| ... |15|  |w0|w1| ... |15|       |w0|w1| ... |15|
//           +--+--+-----+--+  +--+--+-----+--+       +--+--+-----+--+    and then the next chunk of x
#pragma once

#include "decoder/reduce.cuh"
#include "decoder/resident/worker.cuh"
#include "products/vector.cuh"

__shared__ float squares_of_tokens[FEW_TOKENS][WARPS / FEW_TOKENS];

class SeveralTokens {
  static constexpr int OCTETS = 12, RESULTS = FEW_TOKENS * BAND_ROWS;  // of a lane's chunk, and of a band
  using Chunk = RawOctet<nv_bfloat16>[OCTETS];

  Worker& worker;
  const Layer& layer;
  const Share& share;
  const u32 warp = __shfl_sync(ALL_LANES, fresh_thread_x() / 32, 0), lane = fresh_thread_x() % 32;
  const u32 g = lane / 4, t = lane % 4;

  // Scratch memory has two bands of every warp's sums, the sums [band][side][token][row], and any scales of rows.
  float* const of_warps = reinterpret_cast<float*>(worker.scratch());
  float* const sums = of_warps + 2 * WARPS * RESULTS;

  // Polling all of x would crowd out the weights, and the senders. So a warp first watches a few words: its part of the
  // squares, or without a norm the last of its own x.
  DEVICE void watch() {
    constexpr int BATCH = 6, LANES = THREADS / FEW_TOKENS;
    if (!layer.x_squares) {
      const int columns = box_columns(layer.coding), own = warp * (columns / WARPS);
      const int column = min((min(layer.boxes, chunk_boxes(layer.coding)) - 1) * columns + own, layer.columns - 2);
      if (t == 0 && tokens.is_running(g) && layer.boxes)
        worker.receive(layer.x + g * worker.p.handoff_pitch + column / 2);
      return __syncwarp();
    }
    const u32 token = warp / (LANES / 32), *own = layer.x_squares + token * worker.p.handoff_pitch;
    const int count = tokens.is_running(token) ? layer.columns / BAND_ROWS : 0;
    float squares = 0;
#pragma unroll 1
    for (int first = fresh_thread_x() % LANES; first < count; first += BATCH * LANES) {
      u32 words[BATCH];
      worker.handoff.receive([&] {
#pragma unroll
        for (int i = 0; i < BATCH; i++)
          words[i] = worker.handoff.read(own + first + i * LANES, first + i * LANES < count);
      });
#pragma unroll
      for (const u32 word : words) squares += bit_cast<float>(word);
    }
    squares = across_lanes(squares, Sum{});
    if (lane == 0) squares_of_tokens[token][warp % (LANES / 32)] = squares;
    bar_sync(0, THREADS);
  }

  // A token that did not choose an expert has zeros there. Gives a bit for each box in which this warp has columns.
  template <Coding CODING>
  DEVICE u32 receive_x(Chunk& x, int start, int count) {
    using Piece = std::conditional_t<CODING == Coding::bfloat16, uint2, uint4>;
    constexpr int COLUMNS = box_columns(CODING), PIECE_COLUMNS = sizeof(Piece) / 2;
    constexpr int PIECES = COLUMNS / WARPS / 4 / PIECE_COLUMNS;  // of a box, for each lane
    static_assert(chunk_boxes(CODING) * PIECES * sizeof(Piece) == sizeof(Chunk));
    Piece pieces[chunk_boxes(CODING)][PIECES];
    u32 busy;
    worker.handoff.receive([&] {
      // All of this is worked out for each poll, or every address would be kept in a register.
      const u32 lane = fresh_thread_x() % 32, token = lane / 4, columns = layer.columns;
      const Piece* own = reinterpret_cast<const Piece*>(layer.x + token * worker.p.handoff_pitch);
      const u32 first = fresh_thread_x() / 32 * (COLUMNS / WARPS) + lane % 4 * PIECE_COLUMNS;
      const u32 end = layer.boxes * COLUMNS;
      const bool is_summed = layer.is_summed(), is_running = tokens.is_running(token);
      u32 chosen = is_summed ? u32(start) / layer.boxes : 0, column = start * COLUMNS - chosen * end + first;
      busy = 0;
#pragma unroll
      for (int i = 0; i < chunk_boxes(CODING); i++) {
        const u32 slot = is_summed && i < count ? choice.slots[chosen][token] : 0;
        const bool is_wanted = is_running && i < count && slot != Choice::NO_SLOT;
        const Piece* row = own + (slot * columns + column) / PIECE_COLUMNS;
#pragma unroll
        for (int n = 0; n < PIECES; n++) {
          pieces[i][n] = worker.handoff.read(row + 4 * n, is_wanted && column + 4 * n * PIECE_COLUMNS < columns);
        }
        busy |= u32(column < columns) << i;
        if ((column += COLUMNS) >= end) column = first, chosen++;
      }
    });
    __syncwarp();
    memcpy(x, pieces, sizeof pieces);
    return __shfl_sync(ALL_LANES, busy, 0);
  }

  // `x` is this box's. `codes` and `scales` are this lane's first in a slot.
  template <Coding CODING>
  DEVICE void multiply_box(float (&products)[2][4], const u32* x, u32 codes, u32 scales, bool is_busy, int number) {
    Cursor& cursor = worker.cursor;
    const auto octet = [&](int n) { return reinterpret_cast<const Octet<half2>*>(x)[n]; };
    wait_or_trap(cursor.is_full(), cursor.lap);
    if constexpr (CODING == Coding::nvfp4) {
      const uint4 w = ldmatrix_x4(cursor.slot() + codes);
      const u32 bytes[2] = {ld_shared<u32>(cursor.slot() + scales), ld_shared<u32>(cursor.slot() + scales + 512)};
      cursor.release(lane, w.x & bytes[0] & bytes[1]);
      if (is_busy) {
        const u32 own = prmt(bytes[0], bytes[1], t < 2 ? 0x6420 : 0x7531);
        const half2 upper = Decoder<half2>::scales(own), lower = Decoder<half2>::scales(own >> 16);
        multiply_add(products[0], decode(w.x, upper, 0), decode(w.y, lower, 0), octet(0));
        multiply_add(products[1], decode(w.z, upper, 1), decode(w.w, lower, 1), octet(1));
      }
    } else {
      const uint2 upper = ld_shared<uint2>(cursor.slot() + codes),
                  lower = ld_shared<uint2>(cursor.slot() + codes + 1024);
      cursor.release(lane, upper.x & lower.x);
      const auto pair = [](u32 word) { return bit_cast<nv_bfloat162>(word); };
      if constexpr (CODING == Coding::fp8) {
        multiply_add(products[0], decode_fp8(upper.x, upper.y), decode_fp8(lower.x, lower.y), octet(0));
      } else {
        mma_m16n8k16(products[number % 2], {pair(upper.x), pair(lower.x), pair(upper.y), pair(lower.y)},
                     {pair(x[0]), pair(x[1])});
      }
    }
    cursor.advance(worker.p, 1);
  }

  // One group of warps adds them up, while the others go on to the next band.
  DEVICE void add_up(float4 own, int band, int turn, bool is_first) const {
    float* all = of_warps + turn * WARPS * RESULTS;
    reinterpret_cast<float4*>(all)[warp * 32 + lane] = own;
    bar_sync(0, THREADS);
    if (warp / BOX_TILES != band % GROUPS) return;
    const u32 i = warp % BOX_TILES * 32 + lane, token = i / 4 % 4 * 2 + i % 2, row = i / 16 + i / 2 % 2 * 8;
    float& total = sums[band * RESULTS + token * BAND_ROWS + row];
    float parts[4] = {is_first ? 0 : total};
#pragma unroll
    for (int other = 0; other < WARPS; other++) parts[other % 4] += all[other * RESULTS + i];
    total = (parts[0] + parts[1]) + (parts[2] + parts[3]);
  }

  template <Coding CODING>
  DEVICE void multiply(const RowScales& row_scales, const int& phase) {
    constexpr int BOXES = chunk_boxes(CODING), BOX_WORDS = 4 * OCTETS / BOXES;
    const u32 tile = warp / 4, half_row = 2 * (warp % 4);  // its first 16 bytes in each row of that tile
    const u32 codes =
        tile * TILE_BYTES + (CODING == Coding::nvfp4 ? lane % 16 * 128 + 16 * (half_row + lane / 16 ^ lane % 8)
                                                     : g * 128 + 16 * (half_row + t / 2 ^ g) + 8 * (t % 2));
    const u32 scales = SCALES_OFFSET + 64 * g + 16 * (tile ^ g / 2) + 4 * (warp % 4);
    int turn = 0;
#pragma unroll 1
    for (int start = 0; start < share.length; start += BOXES) {
      const int count = min(BOXES, share.length - start);
      Chunk raw;
      const u32 busy = receive_x<CODING>(raw, start, count);
      u32 x[4 * OCTETS];
      float2 units = {1, 1};  // of this lane's results
      if constexpr (CODING == Coding::bfloat16) {
        memcpy(x, raw, sizeof x);
      } else {
        const auto scaled = normalize<FOUR_IN_A_ROW>(raw, count * BOX_WORDS / 4);
        memcpy(x, scaled.terms, sizeof x);
        const float unit = scaled.unit * (CODING == Coding::fp8 ? UNPACKED_UNIT / DECODED_UNIT : 1);
        units = {__shfl_sync(ALL_LANES, unit, 8 * t), __shfl_sync(ALL_LANES, unit, 8 * t + 4)};
      }
      if (start == 0) worker.start_multiplying(phase);

#pragma unroll 1
      for (int band = 0; band < share.bands * layer.sides; band++, turn ^= 1) {
        float products[2][4] = {};
#pragma unroll
        for (int i = 0; i < BOXES; i++) {
          if (i == count) break;
          multiply_box<CODING>(products, x + i * BOX_WORDS, codes, scales, busy >> i & 1, i);
          if (CODING != Coding::fp8 || !row_scales.values) continue;
          const float2 own = row_scales.at(band * share.length + start + i, g);
#pragma unroll
          for (int n = 0; n < 4; n++) products[1][n] += products[0][n] * (n < 2 ? own.x : own.y), products[0][n] = 0;
        }
        const auto result = [&](int n) { return (products[0][n] + products[1][n]) * (n % 2 ? units.y : units.x); };
        add_up({result(0), result(1), result(2), result(3)}, band, turn, start == 0);
      }
    }
  }

 public:
  DEVICE SeveralTokens(Worker& worker, const Layer& layer, const Share& share)
      : worker(worker), layer(layer), share(share) {}

  DEVICE void run(const int& phase) {
    const RowScales row_scales(layer, sums + share.bands * layer.sides * RESULTS);
    row_scales.load(layer, share);
    watch();
    if (layer.coding == Coding::nvfp4) {
      multiply<Coding::nvfp4>(row_scales, phase);
    } else if (layer.coding == Coding::fp8) {
      multiply<Coding::fp8>(row_scales, phase);
    } else {
      multiply<Coding::bfloat16>(row_scales, phase);
    }
    bar_sync(0, THREADS);
  }

  DEVICE float sum_of(int band_and_side, int row, int token) const {
    return share.length ? sums[band_and_side * RESULTS + token * BAND_ROWS + row] : 0;
  }

  DEVICE float squares_of(int token) const { return squares_of_tokens[token][0] + squares_of_tokens[token][1]; }
};
