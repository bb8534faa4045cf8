// Stands in for the CUDA runtime and NCCL, under a real CUDA build of torch.
//
// Device memory is host memory. A launch is only counted. NCCL's calls run later, on a thread for each
// communicator, and pass their data through files. A stream is the set of such calls that it has waited for.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace {
using Call = std::shared_future<void>;
using Lock = std::lock_guard<std::recursive_mutex>;

struct Place {  // a stream, or an event
  std::vector<Call> after;
  bool capturing = false;
};

constexpr int DEVICES = 3;
auto& mutex = *new std::recursive_mutex;
auto& pinned = *new std::map<const char*, size_t, std::greater<>>;
Place* const default_streams = new Place[DEVICES];
auto& captured = *new std::vector<Place*>;  // the streams of the capture that is under way
thread_local int device;
thread_local cudaStreamCaptureMode capture_mode;

bool is_done(const Call& call) { return call.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }

Place& place(void* handle) { return uintptr_t(handle) < 3 ? default_streams[device] : *static_cast<Place*>(handle); }

std::vector<Call> unfinished(void* handle) {
  Lock lock(mutex);
  std::erase_if(place(handle).after, is_done);
  return place(handle).after;
}

template <class Handle>
cudaError_t create(Handle* handle) {
  return *handle = reinterpret_cast<Handle>(new Place), cudaSuccess;
}
}  // namespace

extern "C" {
struct Counts {
  std::atomic<int64_t> launches, waits, contexts, hung, broken, idle;
} stub;
thread_local bool stub_dry;  // while a kernel's host code runs only for its checks and its launches

void stub_catch_up(void* stream, int index = device) {
  for (const Call& call : unfinished(stream ? stream : &default_streams[index])) call.wait();
}

static cudaError_t host_wait(void* handle) {
  if (place(handle).capturing) return cudaErrorStreamCaptureUnsupported;
  return ++stub.waits, stub_catch_up(handle), cudaSuccess;
}

static cudaError_t query(void* handle) {
  if (place(handle).capturing) return cudaErrorCapturedEvent;
  if (!captured.empty() && capture_mode == cudaStreamCaptureModeGlobal) return cudaErrorStreamCaptureUnsupported;
  return unfinished(handle).empty() ? cudaSuccess : cudaErrorNotReady;
}

static cudaError_t launch() { return ++stub.launches, cudaSuccess; }

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  return *count = visible ? 1 + std::ranges::count(std::string(visible), ',') : DEVICES, cudaSuccess;
}
cudaError_t cudaGetDevice(int* index) { return *index = device, cudaSuccess; }
cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= DEVICES) return cudaErrorInvalidDevice;
  return stub.contexts |= 1 << (device = index), cudaSuccess;
}
int cuDevicePrimaryCtxGetState(int index, unsigned*, int* active) { return *active = stub.contexts >> index & 1, 0; }
int cuCtxGetCurrent(void** context) { return *context = default_streams, 0; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
const char* cudaGetErrorString(cudaError_t error) { return strdup(("error " + std::to_string(error)).c_str()); }
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = 64, cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -5, cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = 16ul << 30, cudaSuccess; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int index) {
  *card = {};
  strcpy(card->name, "Stub GPU");
  card->uuid.bytes[0] = 1 + index, card->major = 8, card->totalGlobalMem = 16ul << 30;
  card->warpSize = 32, card->multiProcessorCount = 108, card->regsPerMultiprocessor = 1 << 16;
  card->maxThreadsPerBlock = 1024, card->maxThreadsPerMultiProcessor = 2048, card->sharedMemPerBlock = 48 << 10;
  for (int axis : {0, 1, 2}) card->maxThreadsDim[axis] = 1024, card->maxGridSize[axis] = 65535;
  return cudaSuccess;
}

// Memory

cudaError_t cudaMalloc(void** data, size_t bytes) {
  stub.contexts |= 1 << device;
  *data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) {
  Lock lock(mutex);
  cudaMalloc(data, bytes);
  return pinned[static_cast<char*>(*data)] = bytes, cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* data) {
  Lock lock(mutex);
  auto block = pinned.lower_bound(static_cast<const char*>(data));
  bool is_pinned = block != pinned.end() && data < block->first + block->second;
  return found->type = is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered, cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  if (!stub_dry) stub_catch_up(stream), memmove(to, from, bytes);
  return launch();
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (!stub_dry) stub_catch_up(stream), memset(to, value, bytes);
  return launch();
}

// Kernels

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return launch(); }
cudaError_t __cudaLaunchKernel() { return launch(); }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return *blocks = 2, cudaSuccess;
}
void stub_run_dry(bool dry) { stub_dry = dry; }
bool stub_is_idle() { return stub.idle; }
int stub_success() { return 0; }

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return create(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return stub.contexts |= 1 << device, create(event); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return create(event); }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { return *ms = 1, cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Lock lock(mutex);
  return place(event) = {unfinished(stream), place(stream).capturing}, cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t on, unsigned) { return cudaEventRecord(event, on); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Lock lock(mutex);
  if (place(stream).capturing && !place(event).capturing) return cudaErrorStreamCaptureIsolation;
  if (place(event).capturing && !captured.empty()) captured.push_back(&place(stream)), place(stream).capturing = true;
  auto& after = place(stream).after;
  for (const Call& call : unfinished(event)) after.push_back(call);
  if (after.size() > 8) after = {std::async(std::launch::async, [all = after] { for (auto& each : all) each.wait(); })};
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return query(event); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(stream); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return host_wait(event); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return host_wait(stream); }

static Place& everything = *new Place;
cudaError_t cudaDeviceSynchronize() { return host_wait(&everything); }

// A capture runs its work at once, and a replay does nothing.
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  Lock lock(mutex);
  return captured.push_back(&place(stream)), place(stream).capturing = true, cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  Lock lock(mutex);
  for (Place* stream : captured) stream->capturing = false;
  return captured.clear(), create(graph);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatus(place(stream).capturing), cudaSuccess;
}
cudaError_t stub_capture_info(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id) {
  if (id) *id = 1;
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t, unsigned long long) { return create(made); }

cudaError_t stub_entry_point(const char* name, void** function) {
  Dl_info self;
  dladdr(&stub, &self);
  void* found = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
  return *function = found ? found : reinterpret_cast<void*>(stub_success), cudaSuccess;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  if (result) *result = cudaDriverEntryPointSuccess;
  return stub_entry_point(name, function);
}
}

// NCCL

namespace {
enum { SUM, PRODUCT, MAX, MIN, AVERAGE, FIRST_PREMUL };
constexpr size_t WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
struct Id { char text[128]; };
struct Stuck {};

struct Bfloat16 {
  uint16_t bits;
  Bfloat16(float value) {
    uint32_t wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <class Body>
void with_type(int type, Body body) {
  std::tuple<int8_t*, uint8_t*, int32_t*, uint32_t*, int64_t*, uint64_t*, _Float16*, float*, double*, Bfloat16*> all;
  std::apply([&](auto... each) { ((type-- ? void() : body(each)), ...); }, all);
}

struct Communicator {
  std::string folder;
  int size, rank;
  std::atomic<bool> aborted;
  std::map<int, int> sent, received;
  std::vector<double> factors;
  Call last;

  std::string path(int from, int to, int number) {
    return folder + "/" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
  }
  void await(const std::function<bool()>& ready) {
    for (int pause = 50; !ready() || stub.hung || stub.broken; usleep(pause = std::min(2 * pause, 2000)))
      if (aborted) throw Stuck();
  }
  void send(const void* data, size_t bytes, int to) {
    await([] { return true; });
    const std::string name = path(rank, to, sent[to]++);
    std::ofstream(name + "~").write(static_cast<const char*>(data), bytes);
    rename((name + "~").c_str(), name.c_str());
  }
  void receive(void* data, size_t bytes, int from) {  // calls that do not fit hang
    const std::string name = path(from, rank, received[from]++);
    std::error_code absent;
    await([&] { return std::filesystem::file_size(name, absent) == bytes; });
    std::ifstream(name).read(static_cast<char*>(data), bytes);
    unlink(name.c_str());
  }
  void reduce(void* out, size_t count, int type, int op) {
    std::vector<char> inbox(count * WIDTHS[type]);
    const double factor = op == AVERAGE ? 1.0 / size : op >= FIRST_PREMUL ? factors[op - FIRST_PREMUL] : 1;
    for (int from = 0; from < size; ++from) {
      receive(inbox.data(), inbox.size(), from);
      with_type(type, [&]<class T>(T*) {
        for (size_t i = 0; i < count; ++i) {
          T &total = static_cast<T*>(out)[i], part = reinterpret_cast<T*>(inbox.data())[i];
          if (factor != 1) part = T(double(part) * factor);
          total = !from ? part : op == PRODUCT ? T(total * part) : op == MAX ? std::max(total, part)
                               : op == MIN ? std::min(total, part) : T(total + part);
        }
      });
    }
  }
  int enqueue(cudaStream_t stream, std::function<void()> body) {
    if (stub.idle) return 0;
    Lock lock(mutex);
    auto earlier = unfinished(stream);
    if (last.valid()) earlier.push_back(last);
    std::packaged_task<void()> task([=]() mutable {
      for (const Call& call : std::exchange(earlier, {})) call.wait();
      body();
    });
    place(stream).after = {last = task.get_future()};
    unfinished(&everything), everything.after.push_back(last);
    std::thread(std::move(task)).detach();
    return 0;
  }
};

thread_local int depth;
thread_local std::vector<std::function<void()>> receipts;  // of an open group, which follow its sends
}  // namespace

extern "C" {
int ncclGetVersion(int* version) { return *version = 22907, 0; }
const char* ncclGetErrorString(int) { return "an error of the stub"; }
const char* ncclGetLastError(void*) { return ""; }
int ncclGetUniqueId(Id* id) {
  *id = {};
  strcpy(id->text, (std::filesystem::temp_directory_path() / "nccl-XXXXXX").c_str());
  return !mkdtemp(id->text);
}
int ncclCommInitRank(Communicator** made, int size, Id id, int rank) {
  Communicator& comm = *(*made = new Communicator{id.text, size, rank});
  int own = device, other;
  for (int to = 0; to < size; ++to) comm.send(&own, sizeof own, to);
  bool shared = false;
  for (int from = 0; from < size; ++from) comm.receive(&other, sizeof other, from), shared |= from != rank && other == own;
  return shared && !getenv("NCCL_HOSTID") ? 5 : 0;
}
int ncclCommInitRankConfig(Communicator** made, int size, Id id, int rank, void*) {
  return ncclCommInitRank(made, size, id, rank);
}
int ncclCommCount(Communicator* comm, int* size) { return *size = comm->size, 0; }
int ncclCommUserRank(Communicator* comm, int* rank) { return *rank = comm->rank, 0; }
int ncclCommGetAsyncError(Communicator*, int* error) { return *error = stub.broken ? 6 : 0, 0; }
int ncclCommFinalize(Communicator* comm) { return comm->last.valid() ? comm->last.wait() : void(), 0; }
// A minute after an error torch's watchdog aborts again, with a null communicator, which NCCL ignores.
int ncclCommAbort(Communicator* comm) { return comm ? (comm->aborted = true, ncclCommFinalize(comm)) : 0; }
int ncclGroupStart() { return ++depth, 0; }
int ncclGroupEnd() {
  if (!--depth)
    for (auto& receipt : std::exchange(receipts, {})) receipt();
  return 0;
}
int ncclRedOpCreatePreMulSum(int* op, void* factor, int type, int, Communicator* comm) {
  *op = FIRST_PREMUL + comm->factors.size();
  with_type(type, [&]<class T>(T*) { comm->factors.push_back(double(*static_cast<T*>(factor))); });
  return 0;
}
int ncclSend(const void* in, size_t count, int type, int to, Communicator* comm, cudaStream_t stream) {
  return comm->enqueue(stream, [=] { comm->send(in, count * WIDTHS[type], to); });
}
int ncclRecv(void* out, size_t count, int type, int from, Communicator* comm, cudaStream_t stream) {
  ncclGroupStart();
  receipts.push_back([=] { comm->enqueue(stream, [=] { comm->receive(out, count * WIDTHS[type], from); }); });
  return ncclGroupEnd();
}
int ncclAllReduce(const void* in, void* out, size_t count, int type, int op, Communicator* comm, cudaStream_t stream) {
  return launch(), comm->enqueue(stream, [=] {
    try {
      for (int to = 0; to < comm->size; ++to) comm->send(in, count * WIDTHS[type], to);
      comm->reduce(out, count, type, op);
    } catch (Stuck) {  // an aborted kernel leaves garbage
      memset(out, 255, count * WIDTHS[type]);
    }
  });
}
int ncclReduce(const void* in, void* out, size_t count, int type, int op, int root, Communicator* comm, cudaStream_t on) {
  return launch(), comm->enqueue(on, [=] {
    comm->send(in, count * WIDTHS[type], root);
    if (comm->rank == root) comm->reduce(out, count, type, op);
  });
}
int ncclReduceScatter(const char* in, void* out, size_t count, int type, int op, Communicator* comm, cudaStream_t on) {
  return launch(), comm->enqueue(on, [=, bytes = count * WIDTHS[type]] {
    for (int to = 0; to < comm->size; ++to) comm->send(in + to * bytes, bytes, to);
    comm->reduce(out, count, type, op);
  });
}
int ncclBroadcast(const void* in, void* out, size_t count, int type, int root, Communicator* comm, cudaStream_t on) {
  return launch(), comm->enqueue(on, [=, bytes = count * WIDTHS[type]] {
    for (int to = 0; to < comm->size && comm->rank == root; ++to) comm->send(in, bytes, to);
    comm->receive(out, bytes, root);
  });
}
int ncclBcast(void* data, size_t count, int type, int root, Communicator* comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}
static int exchange(const char* in, size_t step, char* out, size_t bytes, Communicator* comm, cudaStream_t stream) {
  return launch(), comm->enqueue(stream, [=] {
    for (int to = 0; to < comm->size; ++to) comm->send(in + to * step, bytes, to);
    for (int from = 0; from < comm->size; ++from) comm->receive(out + from * bytes, bytes, from);
  });
}
int ncclAllGather(const char* in, char* out, size_t count, int type, Communicator* comm, cudaStream_t stream) {
  return exchange(in, 0, out, count * WIDTHS[type], comm, stream);
}
int ncclAlltoAll(const char* in, char* out, size_t count, int type, Communicator* comm, cudaStream_t stream) {
  return exchange(in, count * WIDTHS[type], out, count * WIDTHS[type], comm, stream);
}
}
