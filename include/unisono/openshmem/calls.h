// Declares OpenSHMEM's calls, under the names that UNISONO_NAME makes. shmem.h and pshmem.h each include it.

#ifdef __cplusplus
extern "C" {
#endif

// clang-format off
// The parentheses keep a name from being taken for one of the generic macros.
#define UNISONO_CALL(result, name, ...) result (UNISONO_NAME(shmem_##name))(__VA_ARGS__);
#define UNISONO_REMOTE(result, name, ...) \
  UNISONO_CALL(result, name, __VA_ARGS__, int pe) UNISONO_CALL(result, ctx_##name, shmem_ctx_t ctx, __VA_ARGS__, int pe)
#define UNISONO_SET int PE_start, int logPE_stride, int PE_size

UNISONO_CALL(void, init, void)
UNISONO_CALL(int, init_thread, int requested, int* provided)
UNISONO_CALL(void, finalize, void)
__attribute__((noreturn)) UNISONO_CALL(void, global_exit, int status)
UNISONO_CALL(void, query_initialized, int* initialized)
UNISONO_CALL(void, query_thread, int* provided)
UNISONO_CALL(int, my_pe, void)
UNISONO_CALL(int, n_pes, void)
UNISONO_CALL(int, pe_accessible, int pe)
UNISONO_CALL(int, addr_accessible, const void* addr, int pe)
UNISONO_CALL(void*, ptr, const void* dest, int pe)
UNISONO_CALL(void, info_get_version, int* major, int* minor)
UNISONO_CALL(void, info_get_name, char* name)
UNISONO_CALL(void, pcontrol, int level, ...)

UNISONO_CALL(void*, malloc, size_t size)
UNISONO_CALL(void*, malloc_with_hints, size_t size, long hints)
UNISONO_CALL(void*, calloc, size_t count, size_t size)
UNISONO_CALL(void*, align, size_t alignment, size_t size)
UNISONO_CALL(void*, realloc, void* ptr, size_t size)
UNISONO_CALL(void, free, void* ptr)

UNISONO_CALL(int, team_my_pe, shmem_team_t team)
UNISONO_CALL(int, team_n_pes, shmem_team_t team)
UNISONO_CALL(int, team_get_config, shmem_team_t team, long config_mask, shmem_team_config_t* config)
UNISONO_CALL(int, team_translate_pe, shmem_team_t src_team, int src_pe, shmem_team_t dest_team)
UNISONO_CALL(void*, team_ptr, shmem_team_t team, const void* dest, int pe)
UNISONO_CALL(int, team_split_strided, shmem_team_t parent_team, int start, int stride, int size,
             const shmem_team_config_t* config, long config_mask, shmem_team_t* new_team)
UNISONO_CALL(int, team_split_2d, shmem_team_t parent_team, int xrange,
             const shmem_team_config_t* xaxis_config, long xaxis_mask, shmem_team_t* xaxis_team,
             const shmem_team_config_t* yaxis_config, long yaxis_mask, shmem_team_t* yaxis_team)
UNISONO_CALL(void, team_destroy, shmem_team_t team)

UNISONO_CALL(int, ctx_create, long options, shmem_ctx_t* ctx)
UNISONO_CALL(int, team_create_ctx, shmem_team_t team, long options, shmem_ctx_t* ctx)
UNISONO_CALL(void, ctx_destroy, shmem_ctx_t ctx)
UNISONO_CALL(int, ctx_get_team, shmem_ctx_t ctx, shmem_team_t* team)
UNISONO_CALL(void, ctx_session_start, shmem_ctx_t ctx, long options, const shmem_ctx_session_config_t* config,
             long config_mask)
UNISONO_CALL(void, ctx_session_stop, shmem_ctx_t ctx)

UNISONO_CALL(void, fence, void)
UNISONO_CALL(void, ctx_fence, shmem_ctx_t ctx)
UNISONO_CALL(void, quiet, void)
UNISONO_CALL(void, ctx_quiet, shmem_ctx_t ctx)
UNISONO_CALL(void, pe_quiet, const int* target_pes, size_t npes)
UNISONO_CALL(void, ctx_pe_quiet, shmem_ctx_t ctx, const int* target_pes, size_t npes)
UNISONO_CALL(void, barrier_all, void)
UNISONO_CALL(void, sync_all, void)
UNISONO_CALL(int, team_sync, shmem_team_t team)
UNISONO_CALL(void, set_lock, long* lock)
UNISONO_CALL(int, test_lock, long* lock)
UNISONO_CALL(void, clear_lock, long* lock)

UNISONO_REMOTE(void, signal_set, uint64_t* sig_addr, uint64_t signal)
UNISONO_REMOTE(void, signal_add, uint64_t* sig_addr, uint64_t signal)
UNISONO_CALL(uint64_t, signal_fetch, const uint64_t* sig_addr)
UNISONO_CALL(uint64_t, signal_wait_until, uint64_t* sig_addr, int cmp, uint64_t cmp_value)

// Transfers are named in three ways: shmem_int_put, shmem_put32 and shmem_putmem.
#define UNISONO_TRANSFERS(T, before, after) \
  UNISONO_REMOTE(void, before##put##after, T* dest, const T* source, size_t nelems) \
  UNISONO_REMOTE(void, before##get##after, T* dest, const T* source, size_t nelems) \
  UNISONO_REMOTE(void, before##put##after##_nbi, T* dest, const T* source, size_t nelems) \
  UNISONO_REMOTE(void, before##get##after##_nbi, T* dest, const T* source, size_t nelems) \
  UNISONO_REMOTE(void, before##put##after##_signal, T* dest, const T* source, size_t nelems, \
                 uint64_t* sig_addr, uint64_t signal, int sig_op) \
  UNISONO_REMOTE(void, before##put##after##_signal_nbi, T* dest, const T* source, size_t nelems, \
                 uint64_t* sig_addr, uint64_t signal, int sig_op)
#define UNISONO_STRIDED(T, before, after) \
  UNISONO_TRANSFERS(T, before, after) \
  UNISONO_REMOTE(void, before##iput##after, T* dest, const T* source, ptrdiff_t dst, ptrdiff_t sst, size_t nelems) \
  UNISONO_REMOTE(void, before##iget##after, T* dest, const T* source, ptrdiff_t dst, ptrdiff_t sst, size_t nelems) \
  UNISONO_REMOTE(void, before##ibput##after, T* dest, const T* source, ptrdiff_t dst, ptrdiff_t sst, \
                 size_t bsize, size_t nblocks) \
  UNISONO_REMOTE(void, before##ibget##after, T* dest, const T* source, ptrdiff_t dst, ptrdiff_t sst, \
                 size_t bsize, size_t nblocks)
#define UNISONO_COLLECTIVES(T, before, after) \
  UNISONO_CALL(int, before##broadcast##after, shmem_team_t team, T* dest, const T* source, size_t nelems, int PE_root) \
  UNISONO_CALL(int, before##collect##after, shmem_team_t team, T* dest, const T* source, size_t nelems) \
  UNISONO_CALL(int, before##fcollect##after, shmem_team_t team, T* dest, const T* source, size_t nelems) \
  UNISONO_CALL(int, before##alltoall##after, shmem_team_t team, T* dest, const T* source, size_t nelems) \
  UNISONO_CALL(int, before##alltoalls##after, shmem_team_t team, T* dest, const T* source, ptrdiff_t dst, \
               ptrdiff_t sst, size_t nelems)
#define UNISONO_TYPED(N, T, A) UNISONO_STRIDED(T, N##_, ) UNISONO_COLLECTIVES(T, N##_, )
#define UNISONO_SIZED(bits, bytes, A) UNISONO_STRIDED(void, , bits)
#define UNISONO_ELEMENTS(N, T, A) \
  UNISONO_REMOTE(void, N##_p, T* dest, T value) UNISONO_REMOTE(T, N##_g, const T* source)
UNISONO_TYPES_STANDARD(UNISONO_TYPED, )
UNISONO_TYPES_SIZED(UNISONO_SIZED, )
UNISONO_TRANSFERS(void, , mem)
UNISONO_COLLECTIVES(void, , mem)
UNISONO_TYPES_NUMBER(UNISONO_ELEMENTS, )

// The library's language cannot pass a long double by value.
static __inline__ void UNISONO_NAME(shmem_ctx_longdouble_p)(shmem_ctx_t ctx, long double* dest, long double value, int pe) {
  UNISONO_NAME(shmem_ctx_longdouble_put)(ctx, dest, &value, 1, pe);
}
static __inline__ long double UNISONO_NAME(shmem_ctx_longdouble_g)(shmem_ctx_t ctx, const long double* source, int pe) {
  long double value;
  UNISONO_NAME(shmem_ctx_longdouble_get)(ctx, &value, source, 1, pe);
  return value;
}
static __inline__ void UNISONO_NAME(shmem_longdouble_p)(long double* dest, long double value, int pe) {
  UNISONO_NAME(shmem_ctx_longdouble_p)(SHMEM_CTX_DEFAULT, dest, value, pe);
}
static __inline__ long double UNISONO_NAME(shmem_longdouble_g)(const long double* source, int pe) {
  return UNISONO_NAME(shmem_ctx_longdouble_g)(SHMEM_CTX_DEFAULT, source, pe);
}

#define UNISONO_FETCHING(T, name, ...) \
  UNISONO_REMOTE(T, name, __VA_ARGS__) UNISONO_REMOTE(void, name##_nbi, T* fetch, __VA_ARGS__)
#define UNISONO_UPDATE(N, T, op) \
  UNISONO_REMOTE(void, N##_atomic##op, T* dest, T value) UNISONO_FETCHING(T, N##_atomic_fetch##op, T* dest, T value)
#define UNISONO_WORD(N, T, A) \
  UNISONO_REMOTE(void, N##_atomic_set, T* dest, T value) \
  UNISONO_FETCHING(T, N##_atomic_fetch, const T* source) \
  UNISONO_FETCHING(T, N##_atomic_swap, T* dest, T value)
#define UNISONO_COUNTER(N, T, A) \
  UNISONO_REMOTE(void, N##_atomic_inc, T* dest) \
  UNISONO_FETCHING(T, N##_atomic_fetch_inc, T* dest) \
  UNISONO_FETCHING(T, N##_atomic_compare_swap, T* dest, T cond, T value)
UNISONO_TYPES_WORD(UNISONO_WORD, )
UNISONO_TYPES_COUNTER(UNISONO_COUNTER, )
UNISONO_TYPES_COUNTER(UNISONO_UPDATE, _add)
UNISONO_TYPES_BITS(UNISONO_UPDATE, _and)
UNISONO_TYPES_BITS(UNISONO_UPDATE, _or)
UNISONO_TYPES_BITS(UNISONO_UPDATE, _xor)

#define UNISONO_WATCH_MANY(T, verb, all_result, suffix, values) \
  UNISONO_CALL(all_result, verb##_all##suffix, T* ivars, size_t nelems, const int* status, int cmp, values) \
  UNISONO_CALL(size_t, verb##_any##suffix, T* ivars, size_t nelems, const int* status, int cmp, values) \
  UNISONO_CALL(size_t, verb##_some##suffix, T* ivars, size_t nelems, size_t* indices, const int* status, int cmp, values)
#define UNISONO_WATCH(T, verb, result) \
  UNISONO_CALL(result, verb, T* ivar, int cmp, T cmp_value) \
  UNISONO_WATCH_MANY(T, verb, result, , T cmp_value) \
  UNISONO_WATCH_MANY(T, verb, result, _vector, const T* cmp_values)
#define UNISONO_WATCHED(N, T, A) \
  UNISONO_WATCH(T, N##_wait_until, void) UNISONO_WATCH(T, N##_test, int) UNISONO_CALL(void, N##_wait, T* ivar, T cmp_value)
UNISONO_TYPES_WATCHED(UNISONO_WATCHED, )

#define UNISONO_REDUCE(N, T, op) UNISONO_CALL(int, N##op, shmem_team_t team, T* dest, const T* source, size_t nreduce)
UNISONO_TYPES_MASK(UNISONO_REDUCE, _and_reduce)
UNISONO_TYPES_MASK(UNISONO_REDUCE, _or_reduce)
UNISONO_TYPES_MASK(UNISONO_REDUCE, _xor_reduce)
UNISONO_TYPES_STANDARD(UNISONO_REDUCE, _max_reduce)
UNISONO_TYPES_STANDARD(UNISONO_REDUCE, _min_reduce)
UNISONO_TYPES_SUMMED(UNISONO_REDUCE, _sum_reduce)
UNISONO_TYPES_SUMMED(UNISONO_REDUCE, _prod_reduce)
UNISONO_TYPES_SUMMED(UNISONO_REDUCE, _sum_inscan)
UNISONO_TYPES_SUMMED(UNISONO_REDUCE, _sum_exscan)

// The rest is deprecated.
void UNISONO_NAME(start_pes)(int npes);
int UNISONO_NAME(_my_pe)(void);
int UNISONO_NAME(_num_pes)(void);
void* UNISONO_NAME(shmalloc)(size_t size);
void* UNISONO_NAME(shmemalign)(size_t alignment, size_t size);
void* UNISONO_NAME(shrealloc)(void* ptr, size_t size);
void UNISONO_NAME(shfree)(void* ptr);
UNISONO_CALL(void, wait, long* ivar, long cmp_value)
UNISONO_CALL(void, wait_until, long* ivar, int cmp, long cmp_value)
UNISONO_CALL(void, barrier, UNISONO_SET, long* pSync)
UNISONO_CALL(void, sync, UNISONO_SET, long* pSync)

#define UNISONO_OLD_WORD(N, T, A) \
  UNISONO_CALL(T, N##_fetch, const T* source, int pe) \
  UNISONO_CALL(void, N##_set, T* dest, T value, int pe) \
  UNISONO_CALL(T, N##_swap, T* dest, T value, int pe)
#define UNISONO_OLD_COUNTER(N, T, A) \
  UNISONO_CALL(T, N##_cswap, T* dest, T cond, T value, int pe) \
  UNISONO_CALL(T, N##_fadd, T* dest, T value, int pe) \
  UNISONO_CALL(void, N##_add, T* dest, T value, int pe) \
  UNISONO_CALL(T, N##_finc, T* dest, int pe) \
  UNISONO_CALL(void, N##_inc, T* dest, int pe)
UNISONO_TYPES_WORD(UNISONO_OLD_WORD, )
UNISONO_TYPES_COUNTER(UNISONO_OLD_COUNTER, )
UNISONO_CALL(long, swap, long* dest, long value, int pe)

#define UNISONO_OLD_COLLECTIVES(bits, bytes, A) \
  UNISONO_CALL(void, broadcast##bits, void* dest, const void* source, size_t nelems, int PE_root, UNISONO_SET, long* pSync) \
  UNISONO_CALL(void, collect##bits, void* dest, const void* source, size_t nelems, UNISONO_SET, long* pSync) \
  UNISONO_CALL(void, fcollect##bits, void* dest, const void* source, size_t nelems, UNISONO_SET, long* pSync) \
  UNISONO_CALL(void, alltoall##bits, void* dest, const void* source, size_t nelems, UNISONO_SET, long* pSync) \
  UNISONO_CALL(void, alltoalls##bits, void* dest, const void* source, ptrdiff_t dst, ptrdiff_t sst, size_t nelems, \
               UNISONO_SET, long* pSync)
#define UNISONO_TO_ALL(N, T, op) \
  UNISONO_CALL(void, N##op##_to_all, T* dest, const T* source, int nreduce, UNISONO_SET, T* pWrk, long* pSync)
UNISONO_TYPES_OLD_SIZED(UNISONO_OLD_COLLECTIVES, )
UNISONO_TYPES_OLD_MASK(UNISONO_TO_ALL, _and)
UNISONO_TYPES_OLD_MASK(UNISONO_TO_ALL, _or)
UNISONO_TYPES_OLD_MASK(UNISONO_TO_ALL, _xor)
UNISONO_TYPES_OLD_NUMBER(UNISONO_TO_ALL, _max)
UNISONO_TYPES_OLD_NUMBER(UNISONO_TO_ALL, _min)
UNISONO_TYPES_OLD_SUMMED(UNISONO_TO_ALL, _sum)
UNISONO_TYPES_OLD_SUMMED(UNISONO_TO_ALL, _prod)
// clang-format on

#ifdef __cplusplus
}
#endif
