// The types that tensor cores multiply.
#pragma once

#include "prelude.cuh"

template <typename T> constexpr bool is_int8 = is_same<T, i8> || is_same<T, u8>;
template <typename T> constexpr bool is_fp8 = is_same<T, f8e4m3fn> || is_same<T, f8e5m2>;

// What holds a sum of products of T.
template <typename T> using SumOf = choose<is_int8<T>, int, float>;
