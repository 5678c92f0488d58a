// NCCL. The ranks of a communicator meet in a file that they all map.
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "gpu.h"
#include "state.h"

constexpr int MAX_RANKS = 8, REMOTE_ERROR = 6;
constexpr size_t ROOM_BYTES = 1 << 18;  // a larger operation waits for its peers, but moves nothing
enum Kind { ALL_REDUCE = 1, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, SPLIT };
enum Type { INT32 = 2, INT64 = 4, FLOAT32 = 7, FLOAT64 = 8 };
enum Reduction { SUM, PRODUCT, MAX, MIN, AVERAGE };

struct Mailbox {
  std::atomic<long> sent, received;
  char bytes[ROOM_BYTES];
};

struct Member {
  std::atomic<int> pid, is_closing, kind;
  std::atomic<long> entered, finished;  // the numbers of collectives
  char bytes[ROOM_BYTES];
  Mailbox to[MAX_RANKS];
};

struct Communicator {
  Member *members;
  std::string id;
  int rank, size, device, splits = 0;
  long enqueued = 0, sends[MAX_RANKS] = {}, receives[MAX_RANKS] = {};
  std::atomic<bool> is_aborted{false};

  Member &me() { return members[rank]; }
  template <class Test>
  bool all(Test test) { return std::all_of(members, members + size, test); }
};

struct UniqueId {
  char text[128];
};

static size_t width_of(int type) {
  static const int widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return widths[type];
}

static bool is_gone(const Member &member) { return kill(member.pid, 0) != 0; }

// Between ncclGroupStart and ncclGroupEnd, operations are gathered, and then all proceed together.
static thread_local int group_depth;
static thread_local cudaStream_t group_stream;
static thread_local std::vector<Operation> grouped;

static int submit(cudaStream_t stream, Operation operation) {
  if (group_depth) group_stream = stream, grouped.push_back(operation);
  else enqueue(stream, operation);
  return 0;
}

API int ncclGroupStart() { return group_depth++, 0; }

API int ncclGroupEnd() {
  if (--group_depth || grouped.empty()) return 0;
  enqueue(group_stream, [left = std::move(grouped)]() mutable {
    left.erase(std::remove_if(left.begin(), left.end(), [](Operation &step) { return step(); }), left.end());
    return left.empty();
  });
  grouped.clear();
  return 0;
}

// Blocks its caller until all ranks have come.
static Communicator *join(const std::string &id, int size, int rank) {
  make_context();
  size_t bytes = MAX_RANKS * sizeof(Member);
  int fd = open((std::string(state_file()) + ".nccl-" + id).c_str(), O_RDWR | O_CREAT, 0600);
  if (ftruncate(fd, bytes)) abort();
  auto *members = (Member *)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  close(fd);
  auto *comm = new Communicator{members, id, rank, size, current_device};
  comm->me().pid = getpid();
  while (!comm->all([](Member &member) { return member.pid != 0; })) usleep(2000);
  return comm;
}

// Each rank lays its input down, and once all have, takes what it needs. Ranks in different collectives wait for ever.
static Operation collective(Communicator *comm, Kind kind, const void *input, size_t bytes, std::function<void()> take) {
  long number = ++comm->enqueued;
  return [=] {
    Member &me = comm->me();
    if (comm->is_aborted) return true;
    if (me.entered < number) {
      if (!comm->all([=](Member &member) { return member.finished >= number - 1; })) return false;
      if (input && bytes <= ROOM_BYTES) memcpy(me.bytes, input, bytes);
      me.kind = kind, me.entered = number;
    }
    if (!comm->all([=](Member &member) { return member.entered >= number && member.kind == kind; })) return false;
    if (bytes <= ROOM_BYTES) take();
    me.finished = number;
    return true;
  };
}

static int start(Communicator *comm, Kind kind, const void *input, size_t bytes, cudaStream_t stream,
                 std::function<void()> take) {
  return is_capturing(stream) ? 0 : submit(stream, collective(comm, kind, input, bytes, take));
}

template <class Number>
static void reduce_as(Communicator *comm, void *output, size_t first, size_t count, int reduction) {
  for (size_t index = 0; index < count; index++) {
    auto of = [&](int rank) { return ((Number *)comm->members[rank].bytes)[first + index]; };
    Number total = of(0);
    for (int rank = 1; rank < comm->size; rank++)
      total = reduction == MAX ? std::max(total, of(rank)) : reduction == MIN ? std::min(total, of(rank)) : total + of(rank);
    ((Number *)output)[index] = reduction == AVERAGE ? total / comm->size : total;
  }
}

static void reduce(Communicator *comm, void *output, size_t first, size_t count, int type, int reduction) {
  if (type == INT32) reduce_as<int>(comm, output, first, count, reduction);
  if (type == INT64) reduce_as<long>(comm, output, first, count, reduction);
  if (type == FLOAT32) reduce_as<float>(comm, output, first, count, reduction);
  if (type == FLOAT64) reduce_as<double>(comm, output, first, count, reduction);
}

API int ncclAllReduce(const void *input, void *output, size_t count, int type, int reduction, Communicator *comm,
                      cudaStream_t stream) {
  return start(comm, ALL_REDUCE, input, count * width_of(type), stream,
               [=] { reduce(comm, output, 0, count, type, reduction); });
}

API int ncclReduce(const void *input, void *output, size_t count, int type, int reduction, int root,
                   Communicator *comm, cudaStream_t stream) {
  return start(comm, REDUCE, input, count * width_of(type), stream,
               [=] { reduce(comm, output, 0, comm->rank == root ? count : 0, type, reduction); });
}

API int ncclReduceScatter(const void *input, void *output, size_t count, int type, int reduction, Communicator *comm,
                          cudaStream_t stream) {
  return start(comm, REDUCE_SCATTER, input, count * width_of(type) * comm->size, stream,
               [=] { reduce(comm, output, count * comm->rank, count, type, reduction); });
}

API int ncclBroadcast(const void *input, void *output, size_t count, int type, int root, Communicator *comm,
                      cudaStream_t stream) {
  size_t bytes = count * width_of(type);
  return start(comm, BROADCAST, input, bytes, stream, [=] { memcpy(output, comm->members[root].bytes, bytes); });
}

API int ncclBcast(void *buffer, size_t count, int type, int root, Communicator *comm, cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

API int ncclAllGather(const void *input, void *output, size_t count, int type, Communicator *comm, cudaStream_t stream) {
  size_t bytes = count * width_of(type);
  return start(comm, ALL_GATHER, input, bytes, stream, [=] {
    for (int rank = 0; rank < comm->size; rank++) memcpy((char *)output + rank * bytes, comm->members[rank].bytes, bytes);
  });
}

API int ncclSend(const void *input, size_t count, int type, int peer, Communicator *comm, cudaStream_t stream) {
  if (is_capturing(stream)) return 0;
  long number = ++comm->sends[peer];
  return submit(stream, [=] {
    Mailbox &box = comm->me().to[peer];
    if (box.sent == number - 1 && box.received == number - 1) {
      memcpy(box.bytes, input, std::min(count * width_of(type), ROOM_BYTES));
      box.sent = number;
    }
    return comm->is_aborted || box.received >= number;
  });
}

API int ncclRecv(void *output, size_t count, int type, int peer, Communicator *comm, cudaStream_t stream) {
  if (is_capturing(stream)) return 0;
  long number = ++comm->receives[peer];
  return submit(stream, [=] {
    Mailbox &box = comm->members[peer].to[comm->rank];
    if (box.sent != number) return comm->is_aborted.load();
    memcpy(output, box.bytes, std::min(count * width_of(type), ROOM_BYTES));
    box.received = number;
    return true;
  });
}

API int ncclGetUniqueId(UniqueId *id) {
  static std::atomic<int> made;
  *id = {};
  snprintf(id->text, sizeof id->text, "%d-%d-%.0f", getpid(), made++, now_s());
  return 0;
}

API int ncclCommInitRank(Communicator **comm, int size, UniqueId id, int rank) {
  *comm = join(id.text, size, rank);
  return 0;
}

API int ncclCommInitRankConfig(Communicator **comm, int size, UniqueId id, int rank, void *) {
  return ncclCommInitRank(comm, size, id, rank);
}

API int ncclCommInitRankScalable(Communicator **comm, int size, int rank, int, UniqueId *ids, void *) {
  return ncclCommInitRank(comm, size, ids[0], rank);
}

API int ncclCommSplit(Communicator *comm, int colour, int key, Communicator **part, void *) {
  struct Wish { int colour, key; } mine{colour, key};
  int size = 0, rank = 0;
  cudaStream_t stream;
  cudaStreamCreateWithFlags(&stream, 0);
  enqueue(stream, collective(comm, SPLIT, &mine, sizeof mine, [&] {
    for (int other = 0; other < comm->size; other++) {
      Wish theirs = *(Wish *)comm->members[other].bytes;
      if (theirs.colour == colour) size++, rank += std::pair(theirs.key, other) < std::pair(key, comm->rank);
    }
  }));
  drain(stream);
  auto id = comm->id + "." + std::to_string(++comm->splits) + "c" + std::to_string(colour);
  *part = colour < 0 ? nullptr : join(id, size, rank);
  return 0;
}

// It waits for the node's other ranks, as NCCL's manual says.
API int ncclCommDestroy(Communicator *comm) {
  while (!comm->is_aborted && comm->me().finished < comm->enqueued) usleep(2000);
  comm->me().is_closing = true;
  while (!comm->is_aborted && !comm->all([](Member &member) { return member.is_closing || is_gone(member); }))
    usleep(2000);
  return 0;
}

API int ncclCommAbort(Communicator *comm) {
  if (comm) comm->is_aborted = true, comm->me().is_closing = true;
  return 0;
}

API int ncclCommCount(Communicator *comm, int *size) { return *size = comm->size, 0; }
API int ncclCommUserRank(Communicator *comm, int *rank) { return *rank = comm->rank, 0; }
API int ncclCommCuDevice(Communicator *comm, int *device) { return *device = comm->device, 0; }
API int ncclCommFinalize(Communicator *) { return 0; }
API int ncclCommRegister(Communicator *, void *memory, size_t, void **handle) { return *handle = memory, 0; }
API int ncclCommDeregister(Communicator *, void *) { return 0; }

static std::atomic<const char *> last_error{""};

API const char *ncclGetLastError(Communicator *) { return last_error; }

// Over NVLink a dead peer goes unnoticed. Over a network it is reported.
API int ncclCommGetAsyncError(Communicator *comm, int *error) {
  bool misses_a_peer = comm->me().finished < comm->enqueued && !comm->all([](Member &it) { return !is_gone(it); });
  *error = 0;
  if (is_link_down) {
    last_error = "NET/IB: Got completion from peer 10.0.0.2<40000> with status=IBV_WC_RETRY_EXC_ERR(12) hca mlx5_0";
    *error = REMOTE_ERROR;
  } else if (misses_a_peer && get(DRIVER, "over_network")) {
    last_error = "socketProgress: Connection closed by remote peer node2<40000>";
    *error = REMOTE_ERROR;
  }
  return 0;
}

// torch's newer back end calls these. The stand-in has no use for their last argument.
API int ncclAllReduceConfig(const void *input, void *output, size_t count, int type, int reduction, Communicator *comm,
                            cudaStream_t stream, void *) {
  return ncclAllReduce(input, output, count, type, reduction, comm, stream);
}

API int ncclReduceConfig(const void *input, void *output, size_t count, int type, int reduction, int root,
                         Communicator *comm, cudaStream_t stream, void *) {
  return ncclReduce(input, output, count, type, reduction, root, comm, stream);
}

API int ncclReduceScatterConfig(const void *input, void *output, size_t count, int type, int reduction,
                                Communicator *comm, cudaStream_t stream, void *) {
  return ncclReduceScatter(input, output, count, type, reduction, comm, stream);
}

API int ncclBroadcastConfig(const void *input, void *output, size_t count, int type, int root, Communicator *comm,
                            cudaStream_t stream, void *) {
  return ncclBroadcast(input, output, count, type, root, comm, stream);
}

API int ncclAllGatherConfig(const void *input, void *output, size_t count, int type, Communicator *comm,
                            cudaStream_t stream, void *) {
  return ncclAllGather(input, output, count, type, comm, stream);
}

API int ncclCommRevoke(Communicator *comm, int) { return comm->is_aborted = true, 0; }
