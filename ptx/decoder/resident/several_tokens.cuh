// Computes a product's sums for up to eight tokens, which are a tensor core's eight columns.
//
// In shared memory, so many vectors would leave no room for the ring. Instead every warp takes 32 bytes from each row
// of every box, and polls just those columns of x, straight into its registers. Lane 4g+t has token g, and rows g and g
// + 8.
//
//              box 0             box 1                   box 5
//           +--+--+-----+--+  +--+--+-----+--+       +--+--+-----+--+
//   band 0  |w0|w1| ... |15|  |w0|w1| ... |15|  ...  |w0|w1| ... |15|    and then the warps' sums are added up
//   band 1  |w0|w1| ... |15|  |w0|w1| ... |15|       |w0|w1| ... |15|
//           +--+--+-----+--+  +--+--+-----+--+       +--+--+-----+--+    and then the next chunk of x
#pragma once

#include "decoder/resident/float16_bands.cuh"
#include "decoder/resident/worker.cuh"

__shared__ u64 handed_in;  // Each warp arrives at this mbarrier once it has stored its sums for a band.

class SeveralTokens {
  static constexpr int RESULTS = FEW_TOKENS * BOX_ROWS;  // A band has this many results.

  // A lane holds BOX_WORDS words of x for each box, and a Chunk for all the boxes of a chunk.
  template <Coding CODING>
  static constexpr int BOX_WORDS = box_columns(CODING) / WARPS / 4 / 2;
  template <Coding CODING>
  using Chunk = RawOctet<nv_bfloat16>[chunk_boxes(CODING) * BOX_WORDS<CODING> / 4];

  // A norm's result comes with a BandWord for each 16 columns, and a warp's columns of a box span BOX_BANDS of those. A
  // token's four lanes read the words of a chunk in turn.
  template <Coding CODING>
  static constexpr int BOX_BANDS = box_columns(CODING) / WARPS / BOX_ROWS;
  template <Coding CODING>
  using Bands = BandWord[chunk_boxes(CODING) * BOX_BANDS<CODING> / 4];

  Worker& worker;
  const ProductParams& layer;
  const AssignedBands& assigned;
  const u32 warp = warp_number(), lane = fresh_thread_x() % 32;
  Cursor cursor = Cursor(cursors_of_warps[warp]);
  const u32 g = lane / 4, t = lane % 4;
  const bool is_float16 = layer.x_is_float16;

  // Scratch memory has every warp's partial sums for two bands, the totals as [band][side][token][row], and any scales
  // of rows.
  float* const of_warps = reinterpret_cast<float*>(worker.scratch());
  float* const sums = of_warps + 2 * WARPS * RESULTS;

  static constexpr u32 NONE = ~0u, LATER_CHUNK = 256;
  // This is the band whose partial sums are still to be added up, plus LATER_CHUNK if an earlier chunk gave it a total.
  u32 pending = NONE;
  // This is the half of `of_warps` that takes the next band, and also the parity of `handed_in`.
  u32 turn = 0;

  // Waits for one word of each token's x. Polling all of x for a long time would take bandwidth from the weights, and
  // from the SMs that are sending it.
  DEVICE void wait_for_first_word() {
    const int column = min(warp * (layer.columns / WARPS), layer.columns - 2);
    worker.receive(layer.x + g * worker.p.handoff_pitch + column / 2, t == 0 && tokens.is_running(g));
  }

  // Polls for a chunk of x. A token gets zeros in the columns of an expert that it did not choose. Returns a bit for
  // each box in which this warp has any columns.
  template <Coding CODING>
  DEVICE u32 receive_x(Chunk<CODING>& x, Bands<CODING>& bands, int start, int count) {
    using Piece = std::conditional_t<CODING == Coding::bfloat16, uint2, uint4>;
    constexpr int BOXES = chunk_boxes(CODING), COLUMNS = box_columns(CODING), PIECE_COLUMNS = sizeof(Piece) / 2;
    constexpr int PIECES = COLUMNS / WARPS / 4 / PIECE_COLUMNS;  // Each lane reads this many of a box.
    static_assert(BOXES * PIECES * sizeof(Piece) == sizeof x);
    Piece pieces[BOXES][PIECES];
    u32 busy;
    // Addresses are recomputed for each poll, or the compiler would keep every one in a register.
    const auto own_x = [&] { return layer.x + fresh_thread_x() % 32 / 4 * worker.p.handoff_pitch; };
    const auto own_column = [] {
      return fresh_thread_x() / 32 * (COLUMNS / WARPS) + fresh_thread_x() % 4 * PIECE_COLUMNS;
    };
    const auto read_box = [&](int i, const Piece* first, int columns_left) {
#pragma unroll
      for (int n = 0; n < PIECES; n++)
        pieces[i][n] = worker.handoff.read(first + 4 * n, 4 * n * PIECE_COLUMNS < columns_left);
    };
    if (layer.is_summed) {
      worker.handoff.receive([&] {
        const Piece* own = reinterpret_cast<const Piece*>(own_x());
        const u32 first = own_column();
        busy = 0;
#pragma unroll
        for (int i = 0; i < BOXES; i++) {
          const u32 box = min(start + i, assigned.length - 1), chosen = layer.by_boxes.of(box),
                    slot = routing.slots[chosen][g];
          const int column = (box - chosen * layer.boxes) * COLUMNS + first,
                    left = i < count ? layer.columns - column : 0;
          read_box(i, own + (slot * layer.columns + column) / PIECE_COLUMNS, slot == Routing::NO_SLOT ? 0 : left);
          busy |= u32(left > 0) << i;
        }
      });
    } else {
      const int first = start * COLUMNS + own_column(), left = tokens.is_running(g) ? layer.columns - first : 0;
      const Piece* own = reinterpret_cast<const Piece*>(own_x() + first / 2);
      constexpr int BANDS = BOX_BANDS<CODING>, BAND_STEP = 4 * WARPS;
      const u32 band = ((start + t / BANDS) * WARPS + warp) * BANDS + t % BANDS;
      const u32* own_bands = layer.x_squares + (band * FEW_TOKENS + g);
      const int bands_left = layer.x_squares && tokens.is_running(g) ? layer.columns / BOX_ROWS - int(band) : 0;
      worker.handoff.receive([&] {
#pragma unroll
        for (int i = 0; i < BOXES; i++) read_box(i, own + i * COLUMNS / PIECE_COLUMNS, left - i * COLUMNS);
#pragma unroll
        for (int i = 0; i < sizeof bands / 4; i++)
          bands[i].word = worker.handoff.read(own_bands + i * BAND_STEP * FEW_TOKENS, i * BAND_STEP < bands_left);
      });
      busy = (1u << min(max(layer.columns - first + COLUMNS - 1, 0) / u32(COLUMNS), BOXES)) - 1;
    }
    memcpy(x, pieces, sizeof pieces);
    return __shfl_sync(ALL_LANES, busy, 0);
  }

  template <Coding CODING>
  DEVICE void add_squares(const Bands<CODING>& bands, bool is_first_chunk) const {
    float sum = 0;
#pragma unroll
    for (const BandWord band : bands) sum += band.squares();
    sum = across_lanes<4>(sum, Sum{});
    if (t == 0) squares_of_warps[g][warp] = sum + (is_first_chunk ? 0 : squares_of_warps[g][warp]);
  }

  // Scales all bands of a chunk of float16 x to one unit, and puts its columns in the order of the decoded weights.
  // Returns that unit.
  template <Coding CODING, int WORDS>
  DEVICE float convert_float16(u32 (&x)[WORDS], const Bands<CODING>& bands) const {
    // Of the four bands that a token's lanes read side by side, a lane has half of two, or a quarter of each.
    constexpr int PIECES = CODING == Coding::bfloat16 ? 4 : 2, PIECE_WORDS = 8 / PIECES;
    const CommonUnit<FOUR_IN_A_ROW> common(bands);
#pragma unroll
    for (int piece = 0; piece < WORDS / PIECE_WORDS; piece++) {
      const u32 reader = (4 * (piece % PIECES) + t) / PIECES;
      const half2 factor = __shfl_sync(ALL_LANES, common.factor(bands[piece / PIECES]), reader, 4);
#pragma unroll
      for (int i = 0; i < PIECE_WORDS; i++) scale_pair(x[piece * PIECE_WORDS + i], factor);
    }
    if constexpr (CODING == Coding::bfloat16) return common.unit;
    RawOctet<half> octets[WORDS / 4];
    memcpy(octets, x, sizeof x);
    const auto reordered = reorder(octets);
    memcpy(x, reordered.terms, sizeof x);
    return common.unit * reordered.unit;
  }

  // Multiplies this warp's columns of the next box. `x` points to that box's words of x. `codes` and `scales` are the
  // offsets of this lane's first in a slot.
  template <Coding CODING>
  DEVICE void multiply_box(float (&products)[2][4], const u32* x, u32 codes, u32 scales, bool is_busy) {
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
        const nv_bfloat162 w[4] = {pair(upper.x), pair(lower.x), pair(upper.y), pair(lower.y)};
        if (is_float16) {
          mma_m16n8k16(products[0], w, {bit_cast<half2>(x[0]), bit_cast<half2>(x[1])});
        } else {
          mma_m16n8k16(products[0], w, {pair(x[0]), pair(x[1])});
        }
      }
    }
    cursor.advance(worker.p, 1);
  }

  // Waits until all warps have handed in the pending band. One group of warps then adds up their partial sums.
  DEVICE void add_up() const {
    wait_or_trap(shared_address(&handed_in), turn ^ 1);
    if (warp / BOX_TILES != pending % GROUPS) return;
    const u32 i = warp % BOX_TILES * 32 + lane, token = i / 4 % 4 * 2 + i % 2, row = i / 16 + i / 2 % 2 * 8;
    const float* all = of_warps + (turn ^ 1) * WARPS * RESULTS + i;
    float& total = sums[pending % LATER_CHUNK * RESULTS + token * BOX_ROWS + row];
    float parts[4] = {pending < LATER_CHUNK ? 0 : total};
#pragma unroll
    for (int other = 0; other < WARPS; other++) parts[other % 4] += all[other * RESULTS];
    total = (parts[0] + parts[1]) + (parts[2] + parts[3]);
  }

  // Stores this warp's partial sums of a band. A band is added up only when the next is handed in, so warps seldom wait
  // for each other. A warp that has seen all warps hand in a band knows that the band before has been added up, and so
  // may overwrite that one's half of `of_warps`.
  DEVICE void hand_in(float4 own, u32 band) {
    if (pending != NONE) add_up();
    reinterpret_cast<float4*>(of_warps + turn * WARPS * RESULTS)[warp * 32 + lane] = own;
    __syncwarp();
    if (lane == 0) mbarrier_arrive(shared_address(&handed_in));
    pending = band, turn ^= 1;
  }

  template <Coding CODING>
  DEVICE void multiply(const RowScales& row_scales, const int& phase) {
    constexpr int BOXES = chunk_boxes(CODING), WORDS = BOX_WORDS<CODING>;
    // In each row of its tile, this warp has two 16-byte pieces, starting with piece `half_row`.
    const u32 tile = warp / 4, half_row = 2 * (warp % 4);
    const u32 codes =
        tile * TILE_BYTES + (CODING == Coding::nvfp4 ? lane % 16 * 128 + 16 * (half_row + lane / 16 ^ lane % 8)
                                                     : g * 128 + 16 * (half_row + t / 2 ^ g) + 8 * (t % 2));
    const u32 scales = SCALES_OFFSET + 64 * g + 16 * (tile ^ g / 2) + 4 * (warp % 4);
#pragma unroll 1
    for (int start = 0; start < assigned.length; start += BOXES) {
      const int count = min(BOXES, assigned.length - start);
      Chunk<CODING> raw;
      Bands<CODING> bands = {};
      const u32 busy = receive_x<CODING>(raw, bands, start, count);
      u32 x[BOXES * WORDS];
      memcpy(x, raw, sizeof x);
      float unit = 1;
      if (layer.x_squares) add_squares<CODING>(bands, start == 0);
      if (is_float16) {
        unit = convert_float16<CODING>(x, bands);
      } else if constexpr (CODING != Coding::bfloat16) {
        const auto scaled = normalize<FOUR_IN_A_ROW>(raw, (32 - __clz(busy)) * WORDS / 4);
        memcpy(x, scaled.terms, sizeof x);
        unit = scaled.unit;
      }
      if (CODING == Coding::fp8) unit *= UNPACKED_UNIT / DECODED_UNIT;
      // These are the units of the two tokens whose results this lane has.
      const float2 units = {__shfl_sync(ALL_LANES, unit, 8 * t), __shfl_sync(ALL_LANES, unit, 8 * t + 4)};
      if (start == 0) worker.start_multiplying(phase);

#pragma unroll 1
      for (int band = 0; band < assigned.bands * layer.sides; band++) {
        float products[2][4] = {};
#pragma unroll
        for (int i = 0; i < BOXES; i++) {
          if (i == count) break;
          multiply_box<CODING>(products, x + i * WORDS, codes, scales, busy >> i & 1);
          if (CODING != Coding::fp8 || __builtin_expect(!row_scales.values, true)) continue;
          const float2 own = row_scales.at(band * assigned.length + start + i, g);
#pragma unroll
          for (int n = 0; n < 4; n++) products[1][n] += products[0][n] * (n < 2 ? own.x : own.y), products[0][n] = 0;
        }
        const auto result = [&](int n) { return (products[0][n] + products[1][n]) * (n % 2 ? units.y : units.x); };
        hand_in({result(0), result(1), result(2), result(3)}, start ? band + LATER_CHUNK : band);
      }
    }
  }

 public:
  DEVICE SeveralTokens(Worker& worker, const ProductParams& layer, const AssignedBands& assigned)
      : worker(worker), layer(layer), assigned(assigned) {}

  DEVICE void run(const int& phase) {
    const RowScales row_scales(layer, sums + assigned.bands * layer.sides * RESULTS);
    row_scales.load(layer, assigned);
    if (layer.waits_long) wait_for_first_word();
    if (layer.coding == Coding::nvfp4) {
      multiply<Coding::nvfp4>(row_scales, phase);
    } else if (layer.coding == Coding::fp8) {
      multiply<Coding::fp8>(row_scales, phase);
    } else {
      multiply<Coding::bfloat16>(row_scales, phase);
    }
    cursor.box = 0;
    if (lane == 0) cursors_of_warps[warp] = cursor.word();
    if (pending != NONE) add_up();
    __syncwarp();
    // One more round of arrivals, if needed, lets every product start with parity 0.
    if (turn && lane == 0) mbarrier_arrive(shared_address(&handed_in));
    bar_sync(0, THREADS);
  }

  DEVICE float sum_of(int band_and_side, int row, int token) const {
    return assigned.length ? sums[band_and_side * RESULTS + token * BOX_ROWS + row] : 0;
  }
};
