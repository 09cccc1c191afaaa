// Short names, and the element types that operands may have.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#define DEVICE __device__ __forceinline__

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

constexpr int BLOCK_COLUMNS = 16;  // columns that share a scale
constexpr int BLOCK_BYTES = 8;     // their codes
constexpr u32 ALL_LANES = 0xFFFFFFFF;

// The same numbers as in nvfp4/_runtime/params.py.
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

DEVICE void store_float(u8* address, Type type, float value) {
  if (type == Type::float32) {
    store(address, value);
  } else {
    store(address, round_to_16_bits(value, type));
  }
}

DEVICE float not_a_number() { return bit_cast<float>(0x7FFFFFFF); }
