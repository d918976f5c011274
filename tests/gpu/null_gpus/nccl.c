// NCCL's sum and gather, done for real through shared memory, within a process or between several.
// As with NCCL, a rank waits for ever for one that never comes.
#include "null_gpus.h"

#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#define CHUNK (1 << 20)
enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 };
static const int WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

typedef struct { uint64_t words[16]; } Id;
typedef struct { long joined, arrivals; char chunks[][CHUNK]; } Board;
typedef struct { Board *board; int rank, size, gpu; volatile int aborted; } Comm;

API(ncclGetUniqueId, Id *id) { return getrandom(id, sizeof *id, 0) != sizeof *id; }

static int join(Comm **out, int size, Id id, int rank) {
  char name[64];
  size_t bytes = sizeof(Board) + (size_t)size * CHUNK;
  snprintf(name, sizeof name, "/null-gpus-%lx", id.words[0]);
  int file = shm_open(name, O_CREAT | O_RDWR, 0600);
  if (file < 0 || ftruncate(file, bytes)) return 1;
  Board *board = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (__sync_add_and_fetch(&board->joined, 1) == size) shm_unlink(name);
  *out = malloc(sizeof(Comm));
  **out = (Comm){board, rank, size, current_gpu()};
  return 0;
}

static void meet(Comm *comm) {
  long mine = __sync_add_and_fetch(&comm->board->arrivals, 1);
  long everyone = (mine + comm->size - 1) / comm->size * comm->size;
  while (__sync_add_and_fetch(&comm->board->arrivals, 0) < everyone && !comm->aborted) usleep(20);
}

#define ADD_AS(type) \
  for (size_t i = 0; i < n / sizeof(type); i++) ((type *)to)[i] += ((const type *)from)[i]

// Sums of 16-bit floats stay the first rank's values.
static void add(char *to, const char *from, size_t n, int type) {
  if (type == FLOAT32) ADD_AS(float);
  if (type == FLOAT64) ADD_AS(double);
  if (type == INT32 || type == UINT32) ADD_AS(uint32_t);
  if (type == INT64 || type == UINT64) ADD_AS(uint64_t);
}

static int exchange(Comm *comm, void *from, void *to, size_t bytes, int type, int gathers) {
  for (size_t done = 0; done < bytes; done += CHUNK) {
    size_t n = bytes - done < CHUNK ? bytes - done : CHUNK;
    char *result = readable(to) + done;
    memcpy(comm->board->chunks[comm->rank], readable(from) + done, n);
    meet(comm);
    for (int rank = 0; rank < comm->size; rank++) {
      if (gathers || rank == 0) memcpy(result + rank * bytes, comm->board->chunks[rank], n);
      else add(result, comm->board->chunks[rank], n, type);
    }
    meet(comm);
  }
  return 0;
}

API(ncclAllReduce, void *from, void *to, size_t count, int type, int operation, Comm *comm) {
  COUNT(comm->gpu, SUMS, 1);
  COUNT(comm->gpu, SUMMED_BYTES, count * WIDTHS[type]);
  COUNT(comm->gpu, INT32_SUMS, type == INT32);
  return exchange(comm, from, to, count * WIDTHS[type], type, 0);
}

API(ncclAllGather, void *from, void *to, size_t count, int type, Comm *comm) {
  COUNT(comm->gpu, GATHERS, 1);
  return exchange(comm, from, to, count * WIDTHS[type], type, 1);
}

API(ncclCommInitRank, Comm **out, int size, Id id, int rank) { return join(out, size, id, rank); }
API(ncclCommInitRankConfig, Comm **out, int n, Id id, int rank) { return join(out, n, id, rank); }
API(ncclCommAbort, Comm *comm) { comm->aborted = 1; return 0; }
API(ncclCommCount, Comm *comm, int *out) { *out = comm->size; return 0; }
API(ncclCommUserRank, Comm *comm, int *out) { *out = comm->rank; return 0; }
GIVES(ncclGetVersion, int, 23007) GIVES_SECOND(ncclCommGetAsyncError, int, 0)
RETURNS(ncclGetErrorString, const char *, NAME)
