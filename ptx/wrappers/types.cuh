// Short names, and the element types that operands may have.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#define DEVICE __device__ __forceinline__

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

constexpr int BLOCK_COLUMNS = 16;  // This many columns share a scale.
constexpr int BLOCK_BYTES = 8;     // Their FP4 codes take this many bytes.
constexpr u32 ALL_LANES = 0xFFFFFFFF;

enum class Type : int { float16, bfloat16, float32, int32, int64 };

template <class To, class From>
DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
DEVICE T load(const u8* address) {
  return *reinterpret_cast<const T*>(address);
}

template <class T>
DEVICE void store(u8* address, T value) {
  *reinterpret_cast<T*>(address) = value;
}

DEVICE float load_float(const u8* address, Type type) {
  if (type == Type::float32) return load<float>(address);
  const u16 bits = load<u16>(address);
  return type == Type::float16 ? __half2float(bit_cast<half>(bits)) : bit_cast<float>(u32{bits} << 16);
}

DEVICE u16 round_to_16_bits(float value, Type type) {
  return type == Type::float16 ? bit_cast<u16>(__float2half_rn(value)) : bit_cast<u16>(__float2bfloat16_rn(value));
}

DEVICE uint2 round_to_16_bits(const float (&values)[4], Type type) {
  const auto [a, b, c, d] = values;
  if (type == Type::float16) return {bit_cast<u32>(__floats2half2_rn(a, b)), bit_cast<u32>(__floats2half2_rn(c, d))};
  return {bit_cast<u32>(__floats2bfloat162_rn(a, b)), bit_cast<u32>(__floats2bfloat162_rn(c, d))};
}

DEVICE void store_float(u8* address, Type type, float value) {
  if (type == Type::float32) {
    store(address, value);
  } else {
    store(address, round_to_16_bits(value, type));
  }
}

// load_floats and store_floats need an `address` that is aligned to the size of all four values.
DEVICE float4 load_floats(const u8* address, Type type) {
  if (type == Type::float32) return load<float4>(address);
  const uint2 bits = load<uint2>(address);
  const auto widen = [&](u32 two) {
    return type == Type::float16 ? __half22float2(bit_cast<half2>(two))
                                 : __bfloat1622float2(bit_cast<nv_bfloat162>(two));
  };
  return {widen(bits.x).x, widen(bits.x).y, widen(bits.y).x, widen(bits.y).y};
}

DEVICE void store_floats(u8* address, Type type, const float (&values)[4]) {
  if (type == Type::float32) {
    store(address, float4{values[0], values[1], values[2], values[3]});
  } else {
    store(address, round_to_16_bits(values, type));
  }
}

// Calls visit(two), whose argument has the C++ type of two values of a float `type`.
template <class Visit>
DEVICE void with_type(Type type, Visit visit) {
  type == Type::float32 ? visit(float2{}) : type == Type::float16 ? visit(half2{}) : visit(nv_bfloat162{});
}

template <class Two>
DEVICE Two rounded(float low, float high) {
  if constexpr (std::is_same_v<Two, half2>) {
    return __floats2half2_rn(low, high);
  } else if constexpr (std::is_same_v<Two, nv_bfloat162>) {
    return __floats2bfloat162_rn(low, high);
  } else {
    return {low, high};
  }
}

DEVICE float not_a_number() { return bit_cast<float>(0x7FFFFFFF); }
