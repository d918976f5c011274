// What the stand-in's driver and its NCCL share.
#define _GNU_SOURCE
#define MOST_GPUS 8
#define NAME "null GPU"

// In the order of the fields of Counts in __init__.py.
enum {
  WRITES, WRITTEN_BYTES, READS, READ_BYTES, PEER_COPIES, PEER_BYTES, SYNCS, LAUNCHES,
  SUMS, SUMMED_BYTES, INT32_SUMS, GATHERS, ALLOCATIONS, BYTES_HELD, PEAK_BYTES, COUNTERS
};
extern long null_gpu_counts[MOST_GPUS][COUNTERS];
#define COUNT(gpu, counter, n) __sync_add_and_fetch(&null_gpu_counts[gpu][counter], n)

int current_gpu(void);
char *readable(const void *address);  // Where the host finds a device address's bytes.

// Exports `name` without clashing with its declaration. Trailing parameters may be left out.
#define EXPORT(type, name, ...) \
  type api_##name(__VA_ARGS__) __asm__(#name); \
  type api_##name(__VA_ARGS__)
#define API(name, ...) EXPORT(int, name, __VA_ARGS__)
#define RETURNS(name, type, value) EXPORT(type, name, void) { return value; }
#define GIVES(name, type, value) API(name, type *out) { *out = value; return 0; }
#define GIVES_SECOND(name, type, value) API(name, void *first, type *out) { *out = value; return 0; }
