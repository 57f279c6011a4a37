// OpenSHMEM's type-generic calls, for C11. They pick a typed call by their first pointer.
#pragma once

// clang-format off
#define UNISONO_FIRST(first, ...) (first)
#define UNISONO_SECOND(first, second, ...) (second)
#define UNISONO_CHOICE(N, T, name) , T*: shmem_##N##name, const T*: shmem_##N##name, volatile T*: shmem_##N##name
#define UNISONO_CTX_CHOICE(N, T, name) , T*: shmem_ctx_##N##name, const T*: shmem_ctx_##N##name

#define UNISONO_BY_FIRST(types, name, ...) \
  _Generic(UNISONO_FIRST(__VA_ARGS__, 0) UNISONO_TYPES_##types(UNISONO_CHOICE, name))(__VA_ARGS__)
#define UNISONO_AFTER_TEAM(types, name, ...) \
  _Generic(UNISONO_SECOND(__VA_ARGS__, 0) UNISONO_TYPES_##types(UNISONO_CHOICE, name))(__VA_ARGS__)

// The inner choice must compile when there is no context too. If its default is ever taken, the call does not.
#define UNISONO_AFTER_ANY_CTX(types, name, ...) \
  _Generic(UNISONO_FIRST(__VA_ARGS__, 0), \
           shmem_ctx_t: _Generic(UNISONO_SECOND(__VA_ARGS__, 0) UNISONO_TYPES_##types(UNISONO_CTX_CHOICE, name), default: 0) \
           UNISONO_TYPES_##types(UNISONO_CHOICE, name))(__VA_ARGS__)
#define UNISONO_IF_FIRST(type, then, otherwise, ...) \
  _Generic(UNISONO_FIRST(__VA_ARGS__, 0), type: then, default: otherwise)(__VA_ARGS__)

#define shmem_p(...) UNISONO_AFTER_ANY_CTX(PLAIN_STANDARD, _p, __VA_ARGS__)
#define shmem_g(...) UNISONO_AFTER_ANY_CTX(PLAIN_STANDARD, _g, __VA_ARGS__)
#define shmem_put(...) UNISONO_AFTER_ANY_CTX(PLAIN_STANDARD, _put, __VA_ARGS__)
#define shmem_get(...) UNISONO_AFTER_ANY_CTX(PLAIN_STANDARD, _get, __VA_ARGS__)
#define shmem_put_nbi(...) UNISONO_AFTER_ANY_CTX(PLAIN_STANDARD, _put_nbi, __VA_ARGS__)
#define shmem_get_nbi(...) UNISONO_AFTER_ANY_CTX(PLAIN_STANDARD, _get_nbi, __VA_ARGS__)
#define shmem_iput(...) UNISONO_AFTER_ANY_CTX(PLAIN_STANDARD, _iput, __VA_ARGS__)
#define shmem_iget(...) UNISONO_AFTER_ANY_CTX(PLAIN_STANDARD, _iget, __VA_ARGS__)
#define shmem_ibput(...) UNISONO_AFTER_ANY_CTX(PLAIN_STANDARD, _ibput, __VA_ARGS__)
#define shmem_ibget(...) UNISONO_AFTER_ANY_CTX(PLAIN_STANDARD, _ibget, __VA_ARGS__)
#define shmem_put_signal(...) UNISONO_AFTER_ANY_CTX(PLAIN_STANDARD, _put_signal, __VA_ARGS__)
#define shmem_put_signal_nbi(...) UNISONO_AFTER_ANY_CTX(PLAIN_STANDARD, _put_signal_nbi, __VA_ARGS__)
#define shmem_signal_set(...) UNISONO_IF_FIRST(shmem_ctx_t, shmem_ctx_signal_set, shmem_signal_set, __VA_ARGS__)
#define shmem_signal_add(...) UNISONO_IF_FIRST(shmem_ctx_t, shmem_ctx_signal_add, shmem_signal_add, __VA_ARGS__)

#define shmem_atomic_fetch(...) UNISONO_AFTER_ANY_CTX(PLAIN_WORD, _atomic_fetch, __VA_ARGS__)
#define shmem_atomic_fetch_nbi(...) UNISONO_AFTER_ANY_CTX(PLAIN_WORD, _atomic_fetch_nbi, __VA_ARGS__)
#define shmem_atomic_set(...) UNISONO_AFTER_ANY_CTX(PLAIN_WORD, _atomic_set, __VA_ARGS__)
#define shmem_atomic_swap(...) UNISONO_AFTER_ANY_CTX(PLAIN_WORD, _atomic_swap, __VA_ARGS__)
#define shmem_atomic_swap_nbi(...) UNISONO_AFTER_ANY_CTX(PLAIN_WORD, _atomic_swap_nbi, __VA_ARGS__)
#define shmem_atomic_compare_swap(...) UNISONO_AFTER_ANY_CTX(PLAIN_COUNTER, _atomic_compare_swap, __VA_ARGS__)
#define shmem_atomic_compare_swap_nbi(...) UNISONO_AFTER_ANY_CTX(PLAIN_COUNTER, _atomic_compare_swap_nbi, __VA_ARGS__)
#define shmem_atomic_inc(...) UNISONO_AFTER_ANY_CTX(PLAIN_COUNTER, _atomic_inc, __VA_ARGS__)
#define shmem_atomic_fetch_inc(...) UNISONO_AFTER_ANY_CTX(PLAIN_COUNTER, _atomic_fetch_inc, __VA_ARGS__)
#define shmem_atomic_fetch_inc_nbi(...) UNISONO_AFTER_ANY_CTX(PLAIN_COUNTER, _atomic_fetch_inc_nbi, __VA_ARGS__)
#define shmem_atomic_add(...) UNISONO_AFTER_ANY_CTX(PLAIN_COUNTER, _atomic_add, __VA_ARGS__)
#define shmem_atomic_fetch_add(...) UNISONO_AFTER_ANY_CTX(PLAIN_COUNTER, _atomic_fetch_add, __VA_ARGS__)
#define shmem_atomic_fetch_add_nbi(...) UNISONO_AFTER_ANY_CTX(PLAIN_COUNTER, _atomic_fetch_add_nbi, __VA_ARGS__)
#define shmem_atomic_and(...) UNISONO_AFTER_ANY_CTX(PLAIN_BITS, _atomic_and, __VA_ARGS__)
#define shmem_atomic_fetch_and(...) UNISONO_AFTER_ANY_CTX(PLAIN_BITS, _atomic_fetch_and, __VA_ARGS__)
#define shmem_atomic_fetch_and_nbi(...) UNISONO_AFTER_ANY_CTX(PLAIN_BITS, _atomic_fetch_and_nbi, __VA_ARGS__)
#define shmem_atomic_or(...) UNISONO_AFTER_ANY_CTX(PLAIN_BITS, _atomic_or, __VA_ARGS__)
#define shmem_atomic_fetch_or(...) UNISONO_AFTER_ANY_CTX(PLAIN_BITS, _atomic_fetch_or, __VA_ARGS__)
#define shmem_atomic_fetch_or_nbi(...) UNISONO_AFTER_ANY_CTX(PLAIN_BITS, _atomic_fetch_or_nbi, __VA_ARGS__)
#define shmem_atomic_xor(...) UNISONO_AFTER_ANY_CTX(PLAIN_BITS, _atomic_xor, __VA_ARGS__)
#define shmem_atomic_fetch_xor(...) UNISONO_AFTER_ANY_CTX(PLAIN_BITS, _atomic_fetch_xor, __VA_ARGS__)
#define shmem_atomic_fetch_xor_nbi(...) UNISONO_AFTER_ANY_CTX(PLAIN_BITS, _atomic_fetch_xor_nbi, __VA_ARGS__)

#define shmem_wait_until(...) UNISONO_BY_FIRST(PLAIN_WATCHED, _wait_until, __VA_ARGS__)
#define shmem_wait_until_all(...) UNISONO_BY_FIRST(PLAIN_WATCHED, _wait_until_all, __VA_ARGS__)
#define shmem_wait_until_any(...) UNISONO_BY_FIRST(PLAIN_WATCHED, _wait_until_any, __VA_ARGS__)
#define shmem_wait_until_some(...) UNISONO_BY_FIRST(PLAIN_WATCHED, _wait_until_some, __VA_ARGS__)
#define shmem_wait_until_all_vector(...) UNISONO_BY_FIRST(PLAIN_WATCHED, _wait_until_all_vector, __VA_ARGS__)
#define shmem_wait_until_any_vector(...) UNISONO_BY_FIRST(PLAIN_WATCHED, _wait_until_any_vector, __VA_ARGS__)
#define shmem_wait_until_some_vector(...) UNISONO_BY_FIRST(PLAIN_WATCHED, _wait_until_some_vector, __VA_ARGS__)
#define shmem_test(...) UNISONO_BY_FIRST(PLAIN_WATCHED, _test, __VA_ARGS__)
#define shmem_test_all(...) UNISONO_BY_FIRST(PLAIN_WATCHED, _test_all, __VA_ARGS__)
#define shmem_test_any(...) UNISONO_BY_FIRST(PLAIN_WATCHED, _test_any, __VA_ARGS__)
#define shmem_test_some(...) UNISONO_BY_FIRST(PLAIN_WATCHED, _test_some, __VA_ARGS__)
#define shmem_test_all_vector(...) UNISONO_BY_FIRST(PLAIN_WATCHED, _test_all_vector, __VA_ARGS__)
#define shmem_test_any_vector(...) UNISONO_BY_FIRST(PLAIN_WATCHED, _test_any_vector, __VA_ARGS__)
#define shmem_test_some_vector(...) UNISONO_BY_FIRST(PLAIN_WATCHED, _test_some_vector, __VA_ARGS__)

#define shmem_sync(...) UNISONO_IF_FIRST(shmem_team_t, shmem_team_sync, shmem_sync, __VA_ARGS__)
#define shmem_broadcast(...) UNISONO_AFTER_TEAM(PLAIN_STANDARD, _broadcast, __VA_ARGS__)
#define shmem_collect(...) UNISONO_AFTER_TEAM(PLAIN_STANDARD, _collect, __VA_ARGS__)
#define shmem_fcollect(...) UNISONO_AFTER_TEAM(PLAIN_STANDARD, _fcollect, __VA_ARGS__)
#define shmem_alltoall(...) UNISONO_AFTER_TEAM(PLAIN_STANDARD, _alltoall, __VA_ARGS__)
#define shmem_alltoalls(...) UNISONO_AFTER_TEAM(PLAIN_STANDARD, _alltoalls, __VA_ARGS__)
#define shmem_max_reduce(...) UNISONO_AFTER_TEAM(PLAIN_STANDARD, _max_reduce, __VA_ARGS__)
#define shmem_min_reduce(...) UNISONO_AFTER_TEAM(PLAIN_STANDARD, _min_reduce, __VA_ARGS__)
#define shmem_and_reduce(...) UNISONO_AFTER_TEAM(PLAIN_MASK, _and_reduce, __VA_ARGS__)
#define shmem_or_reduce(...) UNISONO_AFTER_TEAM(PLAIN_MASK, _or_reduce, __VA_ARGS__)
#define shmem_xor_reduce(...) UNISONO_AFTER_TEAM(PLAIN_MASK, _xor_reduce, __VA_ARGS__)
#define shmem_sum_reduce(...) UNISONO_AFTER_TEAM(PLAIN_SUMMED, _sum_reduce, __VA_ARGS__)
#define shmem_prod_reduce(...) UNISONO_AFTER_TEAM(PLAIN_SUMMED, _prod_reduce, __VA_ARGS__)
#define shmem_sum_inscan(...) UNISONO_AFTER_TEAM(PLAIN_SUMMED, _sum_inscan, __VA_ARGS__)
#define shmem_sum_exscan(...) UNISONO_AFTER_TEAM(PLAIN_SUMMED, _sum_exscan, __VA_ARGS__)

// Deprecated.
#define shmem_fetch(...) UNISONO_BY_FIRST(PLAIN_WORD, _fetch, __VA_ARGS__)
#define shmem_set(...) UNISONO_BY_FIRST(PLAIN_WORD, _set, __VA_ARGS__)
#define shmem_swap(...) UNISONO_BY_FIRST(PLAIN_WORD, _swap, __VA_ARGS__)
#define shmem_cswap(...) UNISONO_BY_FIRST(PLAIN_COUNTER, _cswap, __VA_ARGS__)
#define shmem_fadd(...) UNISONO_BY_FIRST(PLAIN_COUNTER, _fadd, __VA_ARGS__)
#define shmem_add(...) UNISONO_BY_FIRST(PLAIN_COUNTER, _add, __VA_ARGS__)
#define shmem_finc(...) UNISONO_BY_FIRST(PLAIN_COUNTER, _finc, __VA_ARGS__)
#define shmem_inc(...) UNISONO_BY_FIRST(PLAIN_COUNTER, _inc, __VA_ARGS__)
// clang-format on
