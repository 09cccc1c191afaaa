// The launches that come before the GEMM. One groups the expert ids, if there are any, and one converts x.

#include "products/gemm/gemm.cuh"
#include "products/prefix_sums.cuh"
#include "products/vector.cuh"

// Shared memory has two words for each warp. The sort then has a count for each bin.
extern __shared__ u32 of_warps[];

namespace {

// Reads eight columns of a vector as they lie, or zeros past its end.
template <class Element>
DEVICE RawOctet<Element> read_octet(const Gemv& p, BatchIndex place, u32 column) {
  RawOctet<Element> raw = {};
  if (column >= p.columns) return raw;
  if constexpr (std::is_same_v<Element, Nvfp4>) {
    raw = {load<u32>(p.x.codes.at(place) + column / 2), p.x_scales(place)[p.x.scale_column(column / BLOCK_COLUMNS)]};
  } else {
    load_aligned(raw, p.x.codes.at(place) + column * sizeof(Element));
  }
  return raw;
}

// Returns the values of an octet's pair j. Those of NVFP4 are in units of DECODED_UNIT, and lack its global scale.
template <class Element>
DEVICE float2 pair_of(const RawOctet<Element>& raw, int j) {
  if constexpr (std::is_same_v<Element, Nvfp4>) {
    return __half22float2(decode(raw.codes, Decoder<half2>::scales(raw.scale), 0).pairs[j]);
  } else {
    Element values[8];
    memcpy(values, raw.words, sizeof values);
    return {values[low_column(j)], values[high_column(j)]};
  }
}

// A thread block converts one vector to float16, times the power of two that puts its largest magnitude in
// [2^14, 2^15). What that cuts from small values is far below the accuracy bound's term of 2^-36 max|x|. float32 takes
// two terms, each in stages of its own.
//
// A share is one octet of each of the four chunks in 128 columns. Each thread keeps its first share in registers, and
// reads any others twice.
template <class Element>
DEVICE void convert(const Gemv& p, const Gemm& g) {
  using Piece = VectorPiece<Element, 4>;
  const BatchIndex place = place_of(p, blockIdx.x);
  const int shares = 4 * g.k_stages / Piece::TERMS;
  RawOctet<Element> raw[4];
  const auto read = [&](u32 share) {
#pragma unroll
    for (int t = 0; t < 4; t++)
      raw[t] = read_octet<Element>(p, place, share / 4 * GEMM_COLUMNS + t * CHUNK_COLUMNS + share % 4 * 8);
  };

  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const u32 seat = p.expert_count ? g.seat_of[blockIdx.x] : place.outer * g.outer_seats + place.inner;
  float own_largest = 0;
#pragma unroll 1
  for (int share = (shares - 1) / blockDim.x * blockDim.x + threadIdx.x; share >= 0; share -= blockDim.x) {
    read(share);
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const auto [low, high] = pair_of(raw[i / 4], i % 4);
      own_largest = fmaxf(own_largest, fmaxf(fabsf(low), fabsf(high)));
    }
  }
  const u32 lane = threadIdx.x % 32, largest = largest_among<WHOLE_WARP>(bit_cast<u32>(own_largest));
  if (lane == 0) of_warps[threadIdx.x / 32] = largest;
  __syncthreads();
  Piece piece;
  const float gain = piece.template choose_gain<WHOLE_WARP>(lane < blockDim.x / 32 ? of_warps[lane] : 0);
  if (threadIdx.x == 0) g.seats[seat] = {place, piece.unit * p.x_scale.at(place, 0)};

#pragma unroll 1
  for (u32 share = threadIdx.x; share < shares; share += blockDim.x) {
    if (share != threadIdx.x) read(share);
#pragma unroll
    for (int n = 0; n < 4 * Piece::TERMS; n++) {
      const int j = n / Piece::TERMS, term = n % Piece::TERMS;
      const auto pair = [&](int t) {
        const float2 values = pair_of(raw[t], j);
        const float low = values.x * gain, high = values.y * gain;
        const half2 head = __floats2half2_rn(low, high);
        return bit_cast<u32>(term ? __floats2half2_rn(low - __low2float(head), high - __high2float(head)) : head);
      };
      u8* group = g.x + (u64{stage_of(g, share / 4, term)} * g.groups + seat / 8) * X_GROUP_BYTES;
      store(group + x_piece_offset(seat, share % 4 / 2, 2 * j + share % 2), uint4{pair(0), pair(1), pair(2), pair(3)});
    }
  }
}

}  // namespace

// grid x: vectors
#define CONVERT(name, Element, registers)                                                  \
  extern "C" __global__ __maxnreg__(registers) void name(const __grid_constant__ Gemv p,   \
                                                         const __grid_constant__ Gemm g) { \
    convert<Element>(p, g);                                                                \
  }
CONVERT(gemm_convert_nvfp4, Nvfp4, 64)
CONVERT(gemm_convert_float16, half, 40)
CONVERT(gemm_convert_bfloat16, nv_bfloat16, 40)
CONVERT(gemm_convert_float32, float, 80)

// One thread block gives each id a seat beside those of the same expert, and lists the passes. The order of the
// seats within a bin is left to chance, since no result depends on it.
extern "C" __global__ __launch_bounds__(32 * GEMM_SORT_WARPS) void gemm_sort(const __grid_constant__ Gemv p,
                                                                             const __grid_constant__ Gemm g) {
  constexpr int THREADS = 32 * GEMM_SORT_WARPS, IN_FLIGHT = 8;
  u32* counts = of_warps + 2 * GEMM_SORT_WARPS;
  const u32 bins = FIRST_EXPERT_BIN + p.expert_count, ids = p.sizes.outer * p.sizes.inner;
  // Counts each id in its bin, and calls visit(its index, the count before).
  const auto count_ids = [&](auto visit) {
#pragma unroll 1
    for (u32 first = threadIdx.x; first < ids; first += IN_FLIGHT * THREADS) {
      int experts[IN_FLIGHT];
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; n++) experts[n] = expert_at(p, place_of(p, min(first + n * THREADS, ids - 1)));
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; n++) {
        if (first + n * THREADS < ids) visit(first + n * THREADS, atomicAdd(counts + FIRST_EXPERT_BIN + experts[n], 1));
      }
    }
    __syncthreads();
  };
  for (u32 bin = threadIdx.x; bin < bins; bin += THREADS) counts[bin] = 0;
  __syncthreads();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  count_ids([](u32, u32) {});

  const u32 each = (bins + THREADS - 1) / THREADS, first = min(threadIdx.x * each, bins), end = min(first + each, bins);
  const auto passes_for = [&](u32 count) { return (count + p.vectors - 1) / p.vectors; };
  const auto seats_for = [](u32 count) { return (count + 7) / 8 * 8; };
  u32 own_passes = 0, own_seats = 0;
  for (u32 bin = first; bin < end; bin++) own_passes += passes_for(counts[bin]), own_seats += seats_for(counts[bin]);
  u32 pass = prefix_sums(own_passes, of_warps, threadIdx.x).x;
  u32 seat = prefix_sums(own_seats, of_warps + GEMM_SORT_WARPS, threadIdx.x).x;
  for (u32 bin = first; bin < end; bin++) {
    const u32 count = counts[bin];
    for (u32 done = 0; done < count; done += p.vectors) {
      g.passes[pass++] = {int(bin) - FIRST_EXPERT_BIN, seat + done, min(p.vectors, count - done)};
    }
    counts[bin] = seat, seat += seats_for(count);
  }
  if (threadIdx.x == THREADS - 1) *g.pass_count = pass;
  __syncthreads();
  count_ids([&](u32 index, u32 seat) { g.seat_of[index] = seat; });
}
