# After a change, run `make backends`.
backend: numpy
namespace: numpy_backend
host: true
supported: [
  abs, acos, acosh, asin, asinh, atan, atanh, cbrt, ceil, conj, copy, cos, cosh, digamma, erf, erf_inv, erfc, exp,
  exp2, expm1, floor, imag, integer_pow, is_finite, lgamma, log, log1p, log2, logistic, neg, not, one_minus_square,
  polynomial, real, round, rsqrt, sign, sin, sinh, sqrt, square, tan, tanh,

  add, add_any, and, atan2, div, eq, ge, gt, le, lt, max, min, mul, ne, nextafter, or, pow, rem, shift_left,
  shift_right_arithmetic, shift_right_logical, sub, xor, bitcast_convert_type, clamp, convert_element_type, select_n,

  broadcast_in_dim, concatenate, dynamic_slice, dynamic_update_slice, empty, gather, iota, pad, reshape, rev, scatter,
  scatter-add, slice, split, squeeze, stack, tile, transpose, unstack,

  argmax, argmin, cummax, cummin, cumprod, cumsum, reduce_and, reduce_max, reduce_min, reduce_or, reduce_prod,
  reduce_sum, sort, top_k,

  conv_general_dilated, dot_general, reduce_window_max, reduce_window_min, reduce_window_sum, select_and_scatter_add,

  random_bits, random_fold_in, random_seed, random_split,
]
