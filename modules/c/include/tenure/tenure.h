/* Tenure for C11, and for any language that can call C. Its ABI stays compatible in every release.
 *
 * Link the CMake target `tenure::cu`, or use `pkg-config --cflags --libs tenure`. Start with the
 * comments of `tenure_handle` and `tenure_status`, which give the rules that every call follows.
 */
#ifndef TENURE_TENURE_H
#define TENURE_TENURE_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct DLManagedTensorVersioned;

/* The version. CMake and pip read these three numbers. */

/// The first number of the headers' version.
#define TENURE_VERSION_MAJOR 0
/// The second number of the headers' version.
#define TENURE_VERSION_MINOR 2
/// The third number of the headers' version.
#define TENURE_VERSION_PATCH 0

/// Returns the version of the library that is loaded, such as "0.2.0". The library may be newer
/// than the headers that the program was built with.
const char* tenure_version(void);

/* Errors. */

/// The result of a call: `TENURE_OK`, which is zero, or the kind of failure.
///
/// No call throws. After a failure, `tenure_error_message` names the operation, the cause and the
/// fix. Each function lists its own failures, and these apply to all:
///
/// - `TENURE_USAGE_ERROR` if a required handle or pointer is null, a handle is of the wrong kind,
///   or a `struct_size` is wrong. Also if a call that needs the driver is made inside the function
///   of a `tenure_call`.
/// - `TENURE_UNAVAILABLE` if an option is set that the installed library is too old to know.
/// - `TENURE_OUT_OF_MEMORY` if the host's heap is exhausted, or the driver has no memory for the
///   call.
typedef enum tenure_status {
  /// The call succeeded.
  TENURE_OK = 0,
  /// A failure of no other kind, such as that of a function given to `tenure_invoke`.
  TENURE_ERROR = 1,
  /// The call was wrong, and was refused before anything changed.
  TENURE_USAGE_ERROR = 2,
  /// A driver, device, library or plugin that the call needs is not on this machine.
  TENURE_UNAVAILABLE = 3,
  /// There is not enough memory. An allocation first waits for queued work and frees what it can.
  TENURE_OUT_OF_MEMORY = 4,

  /// The driver refused a call, or earlier work on the device failed. After a kernel traps, CUDA is
  /// unusable until the process restarts.
  TENURE_DEVICE_ERROR = 5,

  /// The source code does not compile.
  TENURE_COMPILE_ERROR = 6
} tenure_status;

/// Returns the message of the calling thread's latest failure, or an empty string if it has had
/// none. The string is valid until the thread's next failure.
const char* tenure_error_message(void);

/// Returns the driver's `CUresult` for the calling thread's latest failure, or zero if that failure
/// was not a `TENURE_DEVICE_ERROR`.
int tenure_error_code(void);

/// A function that receives the errors that no call can return, such as the race check's reports
/// and the failures of releases.
///
/// It may run on any thread. `message` is valid only during the call, and `code` is the driver's
/// `CUresult` or zero.
typedef void (*tenure_error_handler)(void* context, tenure_status status, const char* message,
                                     int code);

/// Replaces the process's error handler, which is called with `context`.
///
/// With a null `handler`, which is the default, errors are printed to standard error. A report of
/// the race check then also changes an exit status of 0 to 66.
///
/// `release` may be null. Otherwise it is called with `context` once the handler has been replaced
/// and is no longer running.
///
/// @retval TENURE_OUT_OF_MEMORY if the host's heap is exhausted.
tenure_status tenure_set_error_handler(tenure_error_handler handler, void* context,
                                       void (*release)(void* context));

/* Handles. */

/// A counted reference to a device, stream, buffer or any other object of Tenure's.
///
/// What you hand to Tenure lives until its last use has finished, and is then released, once. So
/// you may drop a handle while queued work still uses its object. Any thread may share and drop
/// handles, in any order, and dropping never waits for a device.
///
/// ```c
/// tenure_handle device = NULL, stream = NULL, buffer = NULL;
/// const tenure_dtype float32 = {.code = 2, .bits = 32, .lanes = 1};
/// const float value = 1.5F;
/// float result[4];
/// if (tenure_device_cuda(0, &device) || tenure_stream_create(device, NULL, &stream) ||
///     tenure_allocate(stream, sizeof result, &buffer) ||
///     tenure_fill(stream, buffer, &value, sizeof value, float32) ||
///     tenure_copy_to_host(stream, result, 4, float32, buffer)) {
///   puts(tenure_error_message());
/// } else {
///   printf("%g\n", result[3]);
/// }
/// tenure_drop(buffer);
/// tenure_drop(stream);
/// tenure_drop(device);
/// ```
///
/// Every function follows these rules:
///
/// - Results are the last parameters. You must drop each handle that you are given. If the call
///   fails, the handle is set to null.
/// - A handle that you pass stays yours. Once you have dropped it, it is a dangling pointer, which
///   Tenure cannot detect.
/// - A pointer to options may be null for the defaults, except in `tenure_launch`. Otherwise set
///   `struct_size` to the `sizeof` of the struct, which lets later releases add fields. Zero is the
///   default of every other field.
/// - A parameter named `retain` is null, or one more handle to keep alive until the command has
///   finished. Its memory counts as written, unless it comes from `tenure_mark`.
/// - There is no current device. Tenure uses a GPU's primary context, as the CUDA runtime does, and
///   leaves the thread's current context as it was.
typedef struct tenure_object* tenure_handle;

/// Adds a reference to `handle` and returns it. Each reference needs its own `tenure_drop`. For
/// null, returns null.
tenure_handle tenure_share(tenure_handle handle);

/// Gives up one reference, without waiting for a device. Null is ignored.
void tenure_drop(tenure_handle handle);

/// Makes a handle for a resource of yours, such as a cuBLAS handle, so that commands can keep the
/// resource alive.
///
/// `release` is called with `value` exactly once, on any thread, after the last drop and the last
/// use. It is also called if this function fails, and it may be null.
///
/// If `release` waits for a device, as `cublasDestroy` does, pass that device as `when_idle`. The
/// release then runs only when Tenure's streams on the device are idle, and never inside a drop.
/// Otherwise pass null.
///
/// @retval TENURE_USAGE_ERROR if `when_idle` is neither null nor a device.
tenure_status tenure_own(void* value, void (*release)(void* value), tenure_handle when_idle,
                         tenure_handle* owner);

/// Gets the value that was given to `tenure_own`.
///
/// Tenure assumes that you may change the resource, so batches capture each `tenure_invoke` that
/// takes `owner` again.
///
/// @retval TENURE_USAGE_ERROR if `owner` is not from `tenure_own`.
tenure_status tenure_owned_value(tenure_handle owner, void** value);

/// Keeps the object of `other` alive until the object of `handle` has been released.
///
/// @retval TENURE_USAGE_ERROR if that would make a cycle, or if either handle is a batch or a
///   capture.
tenure_status tenure_keep_alive(tenure_handle handle, tenure_handle other);

/// Makes one handle that keeps `count` handles alive, to pass as a `retain`. Retaining a group
/// costs the same as retaining one handle.
///
/// @retval TENURE_USAGE_ERROR if a member is null, a batch or a capture.
tenure_status tenure_group(const tenure_handle* members, size_t count, tenure_handle* group);

/// Names an object in race reports, leak reports and profilers. The label is copied.
///
/// @retval TENURE_USAGE_ERROR if `handle` is a batch or a capture.
tenure_status tenure_set_label(tenure_handle handle, const char* label);

/// Gets the driver's object behind a handle, such as a `CUstream`, `CUevent` or `CUfunction`. For a
/// buffer or a tensor it gets the address.
///
/// The object still belongs to Tenure, and the result keeps nothing alive. Once you have asked for
/// a stream's native handle, the stream is exposed: it records an event after each command, and
/// only an `exclusive` batch replays its commands. `tenure_enqueue` gives access to the native
/// stream without those costs.
///
/// @retval TENURE_USAGE_ERROR if the object has no native handle.
tenure_status tenure_native(tenure_handle handle, void** native);

/* Devices, streams and events. */

/// A kind of memory.
typedef enum tenure_space {
  /// Ordinary, pageable host memory.
  TENURE_SPACE_HOST = 0,
  /// Page-locked host memory, which GPUs can reach too.
  TENURE_SPACE_PINNED = 1,
  /// A GPU's own memory.
  TENURE_SPACE_CUDA = 2,
  /// Managed memory, which migrates between the host and GPUs.
  TENURE_SPACE_MANAGED = 3
} tenure_space;

/// Where memory or a device is.
typedef struct tenure_place {
  /// The kind of memory: a `tenure_space`.
  int32_t space;
  /// The number of the GPU, or zero for the host.
  int32_t ordinal;
} tenure_place;

/// Options for `tenure_stream_create`.
typedef struct tenure_stream_options {
  /// Set this to the `sizeof` of the struct.
  size_t struct_size;
  /// The stream's CUDA priority. A lower number is more urgent.
  int32_t priority;

  /// If nonzero, the stream's commands wait for conflicting commands of other ordered streams.
  ///
  /// A program on ordered streams gives the result of running its commands one by one, in the order
  /// given, and needs no events. Two commands conflict if they use the same bytes and one of them
  /// writes: see `tenure_mode`. Only the streams wait, not the calling thread. Streams without this
  /// option are not ordered with them.
  int32_t ordered;
} tenure_stream_options;

/// Options for `tenure_record`.
typedef struct tenure_event_options {
  /// Set this to the `sizeof` of the struct.
  size_t struct_size;
  /// If nonzero, the event records its time, for `tenure_event_since`.
  int64_t timed;
} tenure_event_options;

/// Opens the GPU with the given ordinal, counted from zero.
///
/// @retval TENURE_UNAVAILABLE if there is no such GPU, or no driver for CUDA 12.4 or later.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_device_cuda(int ordinal, tenure_handle* device);

/// Opens the host as a device. Its streams run copies, fills and host calls but no kernels, and
/// need no GPU.
///
/// @retval TENURE_UNAVAILABLE if Tenure's host plugin is not installed.
tenure_status tenure_device_host(tenure_handle* device);

/// Gets the number of GPUs, which is zero if there is no driver.
///
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_cuda_count(int* count);

/// Gets the place of a device, a buffer, a tensor, or the device of a stream.
///
/// @retval TENURE_USAGE_ERROR if `handle` is of another kind.
tenure_status tenure_place_of(tenure_handle handle, tenure_place* place);

/// Creates a stream: a queue of commands that run in order on `device`.
///
/// The stream does not wait for CUDA's legacy default stream, nor the default stream for it. Create
/// streams at the start of a program, because the driver sometimes waits for the whole device to
/// create one.
///
/// @retval TENURE_USAGE_ERROR if `device` is not a device.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_stream_create(tenure_handle device, const tenure_stream_options* options,
                                   tenure_handle* stream);

/// Makes a handle for a `CUstream` or `cudaStream_t` that its owner keeps alive and destroys.
///
/// A null `native` means `TENURE_DEFAULT_STREAM`. A borrowed stream is exposed: it records an event
/// after each command, and only an `exclusive` batch replays its commands.
///
/// @retval TENURE_USAGE_ERROR if `device` is the host, or the stream belongs neither to the
///   device's primary context nor to a green context of the device.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_stream_borrow(tenure_handle device, void* native, tenure_handle* stream);
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
/// The native handle of the calling code's default stream: here, the per-thread stream.
#define TENURE_DEFAULT_STREAM ((void*)2) /* cudaStreamPerThread */
/// Implements `tenure_stream_borrow` for code whose default stream is per-thread. For Tenure only.
static inline tenure_status tenure_stream_borrow_per_thread(tenure_handle device, void* native,
                                                            tenure_handle* stream) {
  return tenure_stream_borrow(device, native ? native : TENURE_DEFAULT_STREAM, stream);
}

/// Makes a null `native` mean the per-thread default stream.
#define tenure_stream_borrow(...) tenure_stream_borrow_per_thread(__VA_ARGS__)
#else
/// The native handle of the calling code's default stream.
///
/// It is the legacy default stream, unless the code is compiled with
/// `CUDA_API_PER_THREAD_DEFAULT_STREAM` or nvcc's `--default-stream per-thread`. Then it is the
/// per-thread stream.
#define TENURE_DEFAULT_STREAM NULL
#endif
/// Creates an event that is done once the work queued on `stream` so far has finished.
///
/// @retval TENURE_USAGE_ERROR if `stream` is not a stream.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_record(tenure_handle stream, const tenure_event_options* options,
                            tenure_handle* event);

/// Gets the time from `start` to `event`, in seconds.
///
/// @retval TENURE_USAGE_ERROR unless both events are timed and done.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_event_since(tenure_handle event, tenure_handle start, double* seconds);

/// Makes later work on `stream` wait for `subject`, which is an event or another stream.
///
/// For a stream, the wait covers the work queued there so far. The calling thread does not wait.
///
/// @retval TENURE_USAGE_ERROR if `stream` is being captured and the event was recorded outside the
///   capture.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_wait(tenure_handle stream, tenure_handle subject);

/// Tells, without waiting, whether an event is done or all the work of a stream has finished.
///
/// @retval TENURE_USAGE_ERROR if `subject` is a stream that is being captured, or an event that was
///   recorded in a capture.
/// @retval TENURE_DEVICE_ERROR if the work has failed.
tenure_status tenure_done(tenure_handle subject, bool* done);

/// Waits until an event is done, or until the work queued on a stream so far has finished.
///
/// @retval TENURE_USAGE_ERROR if `subject` is a stream that is being captured, or an event that was
///   recorded in a capture.
/// @retval TENURE_DEVICE_ERROR if the work has failed.
tenure_status tenure_synchronize(tenure_handle subject);

/// Waits for the work queued through Tenure on every stream, then releases the dropped objects that
/// were waiting for that work.
///
/// @retval TENURE_USAGE_ERROR if it is called inside a host call or the work of `tenure_enqueue`.
/// @retval TENURE_DEVICE_ERROR if work on any stream has failed.
tenure_status tenure_synchronize_all(void);

/// Turns the race check on or off, and returns whether it was on. `TENURE_CHECK=1` in the
/// environment turns it on from the start.
///
/// When two commands use the same bytes, one of them writes, and no wait orders them, the check
/// sends a report to the error handler, whatever the timing. It adds no waits. It also reports raw
/// CUDA work and raw waits that would miss the pending commands of a batch.
///
/// - The check does not see waits made by raw CUDA calls, so it reports the races that those waits
///   prevent.
/// - It misses the races of raw CUDA work, of unmanaged pointers, and of pointers that are stored
///   in device memory.
/// - A kernel counts as using all of each argument. Where two streams work on parts of one buffer,
///   pass each its part, from `tenure_subbuffer` or `tenure_slice`.
bool tenure_check_races(bool on);

/* Buffers and tensors. */

/// The type of an element, as in DLPack. For example, `float` is `{2, 32, 1, 0}`.
typedef struct tenure_dtype {
  /// A `DLDataTypeCode`: 0 for a signed integer, 1 unsigned, 2 floating-point, 3 opaque, 4 bfloat,
  /// 5 complex, 6 bool, and so on.
  uint8_t code;

  /// The number of bits in one lane. Zero means that the type is unknown.
  uint8_t bits;
  /// The number of lanes: 1 for a scalar, and more for a vector type.
  uint16_t lanes;
  /// Nonzero if an element of 4 or 6 bits takes a whole byte.
  int32_t padded;
} tenure_dtype;

/// The description of a buffer or a tensor, which `tenure_describe` fills in.
///
/// A buffer is described as one axis of bytes. `shape` and `strides` stay valid as long as the
/// handle that was described.
typedef struct tenure_memory {
  /// Set this to the `sizeof` of the struct.
  size_t struct_size;
  /// The address of the first element, which keeps nothing alive.
  void* data;
  /// Where the memory is.
  tenure_place place;
  /// The type of the elements.
  tenure_dtype dtype;
  /// Nonzero if commands may not write to the memory.
  int32_t read_only;
  /// The number of axes.
  size_t rank;
  /// The extent of each axis.
  const int64_t* shape;
  /// The stride of each axis, in elements.
  const int64_t* strides;
} tenure_memory;

/// How a command uses memory. Ordered streams, parallel batches and the race check find conflicts
/// from it.
typedef enum tenure_mode {
  /// The parameter's type decides: a pointer to `const` is read. All other memory counts as
  /// written, also if the type is unknown.
  TENURE_MODE_UNSAID = 0,

  /// The command only reads the memory.
  TENURE_MODE_READS = 1,
  /// The command writes the memory, and may read it too.
  TENURE_MODE_WRITES = 2
} tenure_mode;

/// Allocates a buffer from the default pool of the stream's device, in stream order.
///
/// The memory is uninitialised and aligned to 256 bytes. Any stream may use it: a first use on
/// another stream waits for the allocation.
///
/// @retval TENURE_OUT_OF_MEMORY if there is no room, even after queued work has finished.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_allocate(tenure_handle stream, size_t bytes, tenure_handle* buffer);

/// Allocates a buffer of uninitialised, page-locked host memory, which any stream may use at once.
///
/// @retval TENURE_OUT_OF_MEMORY if the host has no room.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_allocate_pinned(tenure_handle device, size_t bytes, tenure_handle* buffer);

/// Allocates an uninitialised row-major tensor, as `tenure_allocate` does a buffer. `shape` has
/// `rank` extents.
///
/// @retval TENURE_USAGE_ERROR if `dtype` is not valid, `rank` is over 64, or an extent is negative
///   or too large.
/// @retval TENURE_OUT_OF_MEMORY if there is no room, even after queued work has finished.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_empty(tenure_handle stream, tenure_dtype dtype, size_t rank,
                           const int64_t* shape, tenure_handle* tensor);

/// Makes a buffer for memory that was allocated elsewhere.
///
/// The buffer keeps `owner` alive, and `owner` must keep the memory alive. It is usually a handle
/// from `tenure_own` whose release frees the memory.
///
/// @retval TENURE_USAGE_ERROR if `data` is null and `bytes` is not zero, the range does not fit in
///   the address space, or `place` does not exist.
tenure_status tenure_buffer_from_address(tenure_handle owner, void* data, size_t bytes,
                                         tenure_place place, tenure_handle* buffer);

/// Makes a buffer for `bytes` bytes at `offset` in `buffer`. The part keeps the whole allocation
/// alive.
///
/// @retval TENURE_USAGE_ERROR if the range does not fit in the buffer.
tenure_status tenure_subbuffer(tenure_handle buffer, size_t offset, size_t bytes,
                               tenure_handle* part);

/// Makes a tensor that views the memory at the start of `buffer`, and keeps it alive.
///
/// `shape` and `strides` each have `rank` entries. Strides are in elements, and null `strides`
/// means row-major.
///
/// @retval TENURE_USAGE_ERROR if `dtype` is not valid, `rank` is over 64, an extent is negative, or
///   the tensor does not fit in the buffer.
tenure_status tenure_view(tenure_handle buffer, tenure_dtype dtype, size_t rank,
                          const int64_t* shape, const int64_t* strides, tenure_handle* tensor);

/// Makes a view of part of one axis, as `[begin:end:step]` does in Python. A negative axis or bound
/// counts from the end, and bounds are clamped to the axis.
///
/// @retval TENURE_USAGE_ERROR if there is no such axis, `step` is zero, or the view would begin
///   inside a byte of packed elements.
tenure_status tenure_slice(tenure_handle tensor, int axis, int64_t begin, int64_t end, int64_t step,
                           tenure_handle* view);

/// Makes a view of the same elements with another shape. One extent may be -1, and is then
/// inferred.
///
/// @retval TENURE_USAGE_ERROR if the number of elements differs, or the new shape would need a
///   copy.
tenure_status tenure_reshape(tenure_handle tensor, size_t rank, const int64_t* shape,
                             tenure_handle* view);

/// Gets the address, place, type and shape of a buffer or a tensor. Set `description->struct_size`
/// first.
///
/// @retval TENURE_USAGE_ERROR if `memory` is neither a buffer nor a tensor.
tenure_status tenure_describe(tenure_handle memory, tenure_memory* description);

/// Makes a handle that says how a command uses `memory`, to pass as a `retain` or put in a group.
///
/// A marked view counts as using only its own bytes, whereas an unmarked one counts as writing its
/// whole allocation. `memory` may also be a kernel: `TENURE_MODE_READS` then says that the kernel
/// writes none of its `__device__` variables.
///
/// @retval TENURE_USAGE_ERROR if `mode` is not a `tenure_mode`.
tenure_status tenure_mark(tenure_handle memory, tenure_mode mode, tenure_handle* marked);

/// Imports another library's tensor through DLPack, without a copy.
///
/// Tenure takes `managed` over, also if the call fails, and calls its deleter once, after the last
/// drop and the last use. `ready_on` is null, or the stream on which the producer is writing the
/// tensor. A first use on any other stream then waits for the work queued there so far.
///
/// @retval TENURE_USAGE_ERROR if a field of `managed` is not valid or not supported.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_from_dlpack(struct DLManagedTensorVersioned* managed, tenure_handle ready_on,
                                 tenure_handle* tensor);

/// Exports a tensor through DLPack, without a copy. The receiver must call the deleter of the
/// result.
///
/// `consumer` is null, or the stream on which the receiver will work. That stream waits for the
/// work that has used the tensor, and the memory outlives whatever is queued there when the deleter
/// is called. The stream must still exist then.
///
/// @retval TENURE_USAGE_ERROR if `tensor` is not a tensor, or `consumer` is neither null nor a
///   stream.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_to_dlpack(tenure_handle tensor, tenure_handle consumer,
                               struct DLManagedTensorVersioned** managed);

/* Raw pointers. */

/// Allocates memory as a raw pointer, in place of `cudaMalloc`. Release it with `tenure_free`.
///
/// The memory is uninitialised, and any stream or thread may use it. A command that is given a
/// pointer into it keeps the allocation alive, and is ordered, checked, batched and captured as
/// with a buffer. Pass such a pointer to a launch as `TENURE_FORM_POINTER`.
///
/// - A launch or `tenure_invoke` counts as using the whole allocation, and a copy or fill only its
///   own bytes.
/// - The address one past the end belongs to the allocation.
/// - Tenure cannot see a pointer that is stored in device memory or in a `__constant__`, or that
///   raw CUDA calls use. Tie a table of pointers to its targets with `tenure_buffer_of` and
///   `tenure_keep_alive`.
///
/// @retval TENURE_OUT_OF_MEMORY if there is no room, even after queued work has finished.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_malloc(tenure_handle stream, size_t bytes, void** pointer);

/// Frees memory from `tenure_malloc`, or ends a registration. Null is ignored.
///
/// The call never waits: the memory lives until its last use through Tenure has finished. Unlike
/// `cudaFree`, it does not protect raw CUDA work that still uses the memory.
///
/// Commands refuse a freed pointer until its address is allocated again. The race check delays that
/// reuse: it holds back the last 1,024 freed allocations of `tenure_malloc`, up to a sixteenth of
/// the GPU's memory.
///
/// @retval TENURE_USAGE_ERROR if `pointer` is unknown, has been freed already, or is not the start
///   of its allocation.
tenure_status tenure_free(const void* pointer);

/// Lets commands take raw pointers into memory from `cudaMalloc` or elsewhere, until `tenure_free`.
///
/// After `tenure_free` and the last use, `release` is called with `context`, once the device is
/// idle. If `release` is null, or this call fails, the memory stays yours: wait for its work before
/// you release it.
///
/// - For ordinary host memory, pass the host as `device`.
/// - If one registered range begins where another ends, a pointer to that address uses the later
///   range and keeps both alive.
/// - A null `pointer` with zero `bytes` registers nothing, and `release` is called at once.
///
/// @retval TENURE_USAGE_ERROR if the size is zero or larger than the allocation, the range overlaps
///   memory that is registered or from `tenure_malloc`, or `device` is a GPU and CUDA does not know
///   the address.
tenure_status tenure_register_memory(tenure_handle device, void* pointer, size_t bytes,
                                     void (*release)(void* context), void* context);

/// Lets commands take raw pointers into a buffer or a tensor, and keeps it alive until
/// `tenure_free`. `tenure_native` gives the address.
///
/// @retval TENURE_USAGE_ERROR if the memory has no bytes, or overlaps memory that is registered or
///   from `tenure_malloc`.
tenure_status tenure_register_buffer(tenure_handle memory);

/// Makes a buffer for the whole allocation that a raw pointer is in, for calls that take a handle.
/// For null, the buffer has no bytes.
///
/// @retval TENURE_USAGE_ERROR if `pointer` has been freed, or is neither from `tenure_malloc` nor
///   registered.
tenure_status tenure_buffer_of(const void* pointer, tenure_handle* buffer);

/// Queues a copy between raw pointers, in place of `cudaMemcpyAsync`.
///
/// One side may be host memory that is not registered. The call has then finished with that memory
/// when it returns, so a copy to it waits for the stream. A copy with registered host memory is
/// only queued: wait for the stream before the host touches that memory.
///
/// @retval TENURE_USAGE_ERROR if a pointer is freed or is unknown device memory, both sides are
///   unregistered host memory, the sides overlap, the copy runs past an allocation's end, or a copy
///   to unregistered host memory is being captured.
/// @retval TENURE_OUT_OF_MEMORY if there is no pinned memory to stage host data in.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call, or the work that it waits for has
///   failed.
tenure_status tenure_memcpy(tenure_handle stream, void* to, const void* from, size_t bytes);

/// Queues a fill of `bytes` bytes at a raw pointer, in place of `cudaMemsetAsync`.
///
/// @retval TENURE_USAGE_ERROR if `to` is unknown or freed, or the fill runs past the allocation's
///   end.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_memset(tenure_handle stream, void* to, int byte, size_t bytes);

/* Code and kernels. */

/// Options for `tenure_compile`. Each list of strings is null, or ends with a null pointer.
typedef struct tenure_compile_options {
  /// Set this to the `sizeof` of the struct.
  size_t struct_size;
  /// The file name of the source, for messages and quoted includes. The default is `source.cu`.
  const char* name;
  /// The architecture to compile for, such as `sm_90a`. The default is that of the device.
  const char* architecture;
  /// The template instances to compile, such as `reduce<float, 256>`.
  const char* const* names;
  /// Macros to define, each as `NAME` or `NAME=value`.
  const char* const* defines;
  /// Folders to search for headers, before those of the CUDA toolkit.
  const char* const* include_paths;
  /// More options for NVRTC, which are passed on unchanged.
  const char* const* flags;

  /// If nonzero, each kernel's start overlaps the end of the kernel before it, with the same
  /// results.
  ///
  /// It takes effect from compute capability 9.0 on, between two kernels that were both compiled
  /// with the option. Loads through the read-only cache become ordinary loads. On an exposed stream
  /// it saves time only in an `exclusive` batch, and otherwise costs about one more launch for each
  /// kernel.
  int64_t early_start;
} tenure_compile_options;

/// Compiles CUDA C++ with NVRTC, or takes the result from the cache.
///
/// `device` may be null if the options name an architecture. That needs no GPU, but the code then
/// cannot be loaded. Host functions in the source are left out.
///
/// @retval TENURE_COMPILE_ERROR if the source has an error. The message gives the first error, or
///   the whole log with `TENURE_FULL_LOG=1` in the environment.
/// @retval TENURE_USAGE_ERROR if an option is not valid, or `device` is the host.
/// @retval TENURE_UNAVAILABLE if NVRTC is not installed.
tenure_status tenure_compile(tenure_handle device, const char* source,
                             const tenure_compile_options* options, tenure_handle* code);

/// Makes code for `device` from a copy of a cubin, a fatbin or PTX.
///
/// @retval TENURE_USAGE_ERROR if the bytes are truncated, or are not compiled code.
tenure_status tenure_code_from_bytes(tenure_handle device, const void* bytes, size_t size,
                                     tenure_handle* code);

/// Gets a `__device__`, `__constant__` or `__managed__` variable by its qualified name, as a buffer
/// that keeps the code loaded.
///
/// @retval TENURE_USAGE_ERROR if there is no such variable, or the code has no device or is for
///   another architecture.
/// @retval TENURE_UNAVAILABLE if the code is PTX that is too new for the driver.
/// @retval TENURE_DEVICE_ERROR if the driver cannot load the code.
tenure_status tenure_global(tenure_handle code, const char* name, tenure_handle* buffer);

/// Loads a kernel by name. The kernel keeps its code loaded.
///
/// `signature` is null, or lists the parameters' types, as in `float, const float*, float*, int`.
/// Write a struct of 24 bytes as `byte[24]`. Launches are checked against those types. Code from
/// `tenure_compile` needs no signature, because its types are known from the source. For other code
/// with no signature, only the number and sizes of the arguments are checked.
///
/// Loading a kernel waits for all the work on the device, so load kernels at the start.
///
/// @retval TENURE_USAGE_ERROR if `name` does not match exactly one kernel, the signature is not
///   valid or does not fit the kernel, or the code has no device or is for another architecture.
/// @retval TENURE_UNAVAILABLE if the code is PTX that is too new for the driver.
/// @retval TENURE_DEVICE_ERROR if the driver cannot load the code.
tenure_status tenure_kernel(tenure_handle code, const char* name, const char* signature,
                            tenure_handle* kernel);

/// Makes a kernel from a `CUfunction` whose code you keep loaded. `signature` is as for
/// `tenure_kernel`.
///
/// Tenure cannot tell which `__device__` variables a borrowed kernel uses. To have those uses
/// ordered and checked, pass their memory as the launch's `retain`.
///
/// @retval TENURE_USAGE_ERROR if `device` is the host, or the signature is not valid or does not
///   fit the kernel.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_kernel_borrow(tenure_handle device, void* function, const char* signature,
                                   tenure_handle* kernel);

/* Commands. Each keeps what it is given alive until it has finished. */

/// What a `tenure_argument` holds, and so which of its fields are used.
typedef enum tenure_form {
  /// `bytes` bytes at `value`, of no known type, so only their size is checked. They are searched
  /// for raw pointers that Tenure knows, whose memory is kept alive and counts as written.
  TENURE_FORM_VALUE = 0,

  /// The address of `memory`, which is a buffer or a contiguous tensor.
  TENURE_FORM_MEMORY = 1,
  /// The tensor `memory` with its shape and strides, for a `tenure::Strided` parameter.
  TENURE_FORM_STRIDED = 2,
  /// The address of the first element of the tensor `memory`, whatever its layout.
  TENURE_FORM_ADDRESS_OF = 3,
  /// The pointer `value` itself, which may be null. It keeps nothing alive and orders nothing.
  TENURE_FORM_UNMANAGED = 4,
  /// A signed integer of 1, 2, 4 or 8 `bytes` at `value`, converted to the parameter's type.
  TENURE_FORM_SIGNED = 5,
  /// An unsigned integer of 1, 2, 4 or 8 `bytes` at `value`, converted to the parameter's type.
  TENURE_FORM_UNSIGNED = 6,
  /// A floating-point number of 2, 4 or 8 `bytes` at `value`, converted to the parameter's type.
  TENURE_FORM_FLOATING = 7,
  /// The value of `memory`, which is a handle from `tenure_own`. Only `tenure_invoke` takes it.
  TENURE_FORM_OWNED = 8,

  /// The raw pointer `value` itself, which is null or points into memory that is from
  /// `tenure_malloc` or registered. The allocation is kept alive.
  TENURE_FORM_POINTER = 9,

  /// A struct of `bytes` bytes that may hold raw pointers. `value` points at its `tenure_struct`,
  /// which can say which pointers are only read.
  TENURE_FORM_STRUCT = 10,

  /// A flag to add to any form but `TENURE_FORM_OWNED`. It passes the argument's bits with no
  /// conversion and no check of their type. The size must still be the parameter's.
  TENURE_FORM_AS_IS = 256
} tenure_form;

/// In `tenure_struct::members`, marks a pointer whose memory the command only reads.
#define TENURE_MEMBER_READS UINTPTR_MAX
/// In `tenure_struct::members`, marks a pointer whose memory the command may write.
#define TENURE_MEMBER_WRITES (UINTPTR_MAX - 1)

/// A struct argument and the kinds of its members, for `TENURE_FORM_STRUCT`.
///
/// The command keeps alive the memory of each pointer in the struct that Tenure knows. Other
/// pointers are passed as unmanaged. A member that is marked as a pointer is refused if its memory
/// from `tenure_malloc` has been freed, so set such a member to null.
typedef struct tenure_struct {
  /// The struct to pass.
  const void* data;

  /// Null, or a second struct of the same type whose values say what each member is.
  ///
  /// Set a pointer to `TENURE_MEMBER_READS` or `TENURE_MEMBER_WRITES`, and a number to 1. Where
  /// eight bytes are zero, or if this is null, `data` is searched for known pointers, which count
  /// as written.
  const void* members;

  /// The `_Alignof` of the struct's type.
  size_t alignment;
} tenure_struct;

/// One argument of a kernel or an invoked function. Leave the fields that its form does not use at
/// zero.
typedef struct tenure_argument {
  /// What the argument is: a `tenure_form`.
  int32_t form;
  /// How the command uses the argument's memory: a `tenure_mode`.
  int32_t mode;
  /// The buffer, tensor or owned value, for the forms that take a handle.
  tenure_handle memory;
  /// The address of the value to pass or, for the pointer forms, the pointer itself.
  const void* value;
  /// The size of the number, value or struct.
  size_t bytes;
} tenure_argument;

/// The sizes and options of a `tenure_launch`.
typedef struct tenure_launch_options {
  /// Set this to the `sizeof` of the struct.
  size_t struct_size;
  /// The number of blocks along x, y and z. If x is zero nothing runs. A zero y or z counts as one.
  int64_t grid[3];
  /// The number of threads in a block along x, y and z. A zero counts as one.
  int64_t block[3];
  /// The number of blocks in a cluster. All zeros mean no cluster; otherwise a zero counts as one.
  int64_t cluster[3];
  /// The dynamic shared memory of each block. More than 48 KiB needs no opt-in.
  size_t shared_bytes;
  /// If nonzero, the launch is cooperative, so the whole grid may synchronize.
  int32_t cooperative;

  /// If nonzero, the kernel may start before the previous kernel has ended, by programmatic
  /// dependent launch. Tenure makes an ordinary launch where that would be unsafe, such as after
  /// memory has been reused on the stream.
  int32_t programmatic;

  /// Null, or one more handle to keep alive, such as a group of the buffers behind a pointer table.
  tenure_handle retain;
} tenure_launch_options;

/// Queues a kernel with `count` arguments. `options` must not be null.
///
/// The arguments' values are copied, and their memory is kept alive until the kernel has finished.
///
/// ```c
/// const char* source = "__global__ void set(float* x, float v) { x[threadIdx.x] = v; }";
/// tenure_handle device = NULL, stream = NULL, code = NULL, kernel = NULL, x = NULL;
/// if (tenure_device_cuda(0, &device) || tenure_stream_create(device, NULL, &stream) ||
///     tenure_compile(device, source, NULL, &code) || tenure_kernel(code, "set", NULL, &kernel) ||
///     tenure_allocate(stream, 256 * sizeof(float), &x)) {
///   puts(tenure_error_message());
/// } else {
///   const float v = 2;
///   const tenure_argument arguments[] = {
///       {.form = TENURE_FORM_MEMORY, .memory = x},
///       {.form = TENURE_FORM_FLOATING, .value = &v, .bytes = sizeof v}};
///   const tenure_launch_options sizes = {
///       .struct_size = sizeof sizes, .grid = {1}, .block = {256}};
///   if (tenure_launch(stream, kernel, &sizes, arguments, 2)) puts(tenure_error_message());
/// }
/// const tenure_handle all[] = {x, kernel, code, stream, device};
/// for (int i = 0; i < 5; ++i) tenure_drop(all[i]);  // The kernel may still be running.
/// ```
///
/// The number and sizes of the arguments are always checked. If the kernel's types are known, from
/// its source or its signature, these rules apply too:
///
/// - A number is converted to its parameter's type, and must fit in it.
/// - A tensor must have the dtype that its parameter points to. Integers of one width may be mixed,
///   and a pointer to bytes, to `void` or to a struct takes any dtype.
/// - An address must be aligned for its parameter.
/// - Read-only memory needs a pointer to `const`, or `TENURE_MODE_READS`.
///
/// @retval TENURE_USAGE_ERROR if an argument breaks those rules, a raw pointer is unknown or freed,
///   the sizes are past the device's limits, or the kernel or memory is on a device that the stream
///   cannot use.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_launch(tenure_handle stream, tenure_handle kernel,
                            const tenure_launch_options* options, const tenure_argument* arguments,
                            size_t count);

/// Queues a copy between two buffers or tensors, which may be on any devices.
///
/// Two tensors must have the same dtype and shape, and may have any strides. A buffer stands for
/// the row-major elements of the other side. On a GPU's stream, a copy with ordinary host memory
/// can make the calling thread wait, so prefer pinned memory.
///
/// @retval TENURE_USAGE_ERROR if the sides differ in size, shape or dtype, they overlap, `to` is
///   read-only, or the stream cannot reach the memory.
/// @retval TENURE_OUT_OF_MEMORY if a strided copy needs temporary memory and there is no room.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_copy(tenure_handle stream, tenure_handle to, tenure_handle from);

/// Queues a fill of a buffer or a tensor with copies of the `bytes` bytes at `value`. A null
/// `value` fills with zeros.
///
/// `dtype` is the type of the value, and may be unknown. If it is known and `to` is a tensor, a
/// number is converted to the tensor's dtype. A value may have up to 64 bytes.
///
/// @retval TENURE_USAGE_ERROR if the value does not fit the tensor's dtype or divide the buffer's
///   size, `bytes` is not the size of `dtype`, `to` is read-only, or the stream cannot reach it.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_fill(tenure_handle stream, tenure_handle to, const void* value, size_t bytes,
                          tenure_dtype dtype);

/// Queues a copy of `count` elements between raw pointers, buffers or tensors. It is the general
/// form of `tenure_memcpy`, and treats host memory in the same way.
///
/// Each side has the form `TENURE_FORM_POINTER`, `TENURE_FORM_UNMANAGED` or `TENURE_FORM_MEMORY`. A
/// buffer may be longer than the copy. A tensor is copied whole, so it must have exactly that many
/// bytes, and must have `dtype` if that is known.
///
/// @retval TENURE_USAGE_ERROR if a side has another form, is too short or is a tensor that does not
///   match, and in the cases that `tenure_memcpy` lists.
/// @retval TENURE_OUT_OF_MEMORY if there is no pinned memory to stage host data in.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call, or the work that it waits for has
///   failed.
tenure_status tenure_copy_elements(tenure_handle stream, const tenure_argument* to,
                                   const tenure_argument* from, size_t count, size_t element_bytes,
                                   tenure_dtype dtype);

/// Queues a fill of `count` elements with the `element_bytes` bytes at `value`. A null `value`
/// fills with zeros.
///
/// `to` has the form `TENURE_FORM_POINTER`, `TENURE_FORM_UNMANAGED` or `TENURE_FORM_MEMORY`. A
/// tensor is filled whole, so it must have exactly that many bytes.
///
/// @retval TENURE_USAGE_ERROR if `to` has another form, is an unknown or freed pointer, is too
///   short, or is read-only.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_fill_elements(tenure_handle stream, const tenure_argument* to, size_t count,
                                   const void* value, size_t element_bytes);

/// Copies `count` elements from host memory to all of a buffer or a tensor. An unknown `element`
/// type means bytes.
///
/// The data is staged in pinned memory, so you may reuse `from` as soon as the call returns. The
/// call waits only while the stream already has 32 MiB staged. In a capture, every replay uploads
/// the same values.
///
/// @retval TENURE_USAGE_ERROR if the sizes differ, `element` is neither the tensor's dtype nor
///   bytes, or `to` is read-only.
/// @retval TENURE_OUT_OF_MEMORY if there is no memory to stage the data in.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_copy_from_host(tenure_handle stream, tenure_handle to, const void* from,
                                    size_t count, tenure_dtype element);

/// Copies all of a buffer or a tensor to `count` elements of host memory, and waits for the copy.
/// An unknown `element` type means bytes.
///
/// @retval TENURE_USAGE_ERROR if the sizes differ, `element` is neither the tensor's dtype nor
///   bytes, or the stream is being captured.
/// @retval TENURE_OUT_OF_MEMORY if there is no memory to stage the data in.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call, or the stream's work has failed.
tenure_status tenure_copy_to_host(tenure_handle stream, void* to, size_t count,
                                  tenure_dtype element, tenure_handle from);

/// Queues a host call: `function` runs with `context` on another thread, in the stream's order.
///
/// The function must not use a GPU, through any library, nor wait for a stream. To free `context`
/// afterwards, give it to `tenure_own` and pass that handle as `retain`.
///
/// @retval TENURE_USAGE_ERROR if `function` is null.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_call(tenure_handle stream, void (*function)(void* context), void* context,
                          tenure_handle retain);

/// Calls `work` now, so that it can queue another library's work on the native stream.
///
/// `retain` is kept alive until that work has finished. `work` runs with the device's context
/// current. It must not call Tenure, nor keep `native` after it returns. A batch cannot replay such
/// work: use `tenure_invoke` for that.
///
/// @retval TENURE_USAGE_ERROR if `stream` is a host stream.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_enqueue(tenure_handle stream, void (*work)(void* context, void* native),
                             void* context, tenure_handle retain);

/// Calls `work` now with the native stream, which it may keep. Unlike the work of `tenure_enqueue`,
/// it may call Tenure.
///
/// `retain` is kept alive until the work queued during the call has finished. `work` runs in the
/// caller's current CUDA context, and a batch holds no commands back meanwhile. From then on the
/// stream is exposed, as after `tenure_native`.
///
/// @retval TENURE_USAGE_ERROR if `stream` is a host stream.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_lend(tenure_handle stream, void (*work)(void* context, void* native),
                          void* context, tenure_handle retain);

/// Does what `tenure_lend` does, for `work` that does not keep the native stream. The stream does
/// not become exposed, so batches go on replaying its later commands.
///
/// @retval TENURE_USAGE_ERROR if `stream` is a host stream.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_lend_briefly(tenure_handle stream, void (*work)(void* context, void* native),
                                  void* context, tenure_handle retain);

/// The type of one parameter of an invoked function, against which its argument is checked and
/// converted.
typedef struct tenure_parameter {
  /// The size of the parameter. For a pointer, it is the size of the pointer itself.
  size_t bytes;

  /// The type of a number, or of the elements that a pointer points to. If unknown, any type is
  /// accepted.
  tenure_dtype dtype;

  /// The alignment that a pointer must have, or zero for any.
  size_t alignment;
  /// Nonzero if the function only reads the elements that a pointer points to.
  int64_t read_only;
} tenure_parameter;

/// Options for `tenure_invoke`.
typedef struct tenure_invoke_options {
  /// Set this to the `sizeof` of the struct.
  size_t struct_size;
  /// Null, or one entry for each argument, to check and convert it.
  const tenure_parameter* parameters;
  /// Passed to the function, for example to report errors through. The work must not depend on it.
  void* context;

  /// Tells apart the functions that one wrapper calls, in a batch's cache of captured calls. The
  /// default is the address of the function.
  const void* identity;
} tenure_invoke_options;

/// A function for `tenure_invoke`, which queues another library's work on the stream `native`.
///
/// As for `cuLaunchKernel`, `arguments[i]` is the address of argument `i`, so for memory it is the
/// address of a pointer. The function returns zero for success, or else the library's status.
typedef int (*tenure_invoke_function)(void* context, void* native, void* const* arguments);

/// Queues another library's call as if it were a kernel, so that a batch can replay it.
///
/// The arguments are checked and kept alive as for `tenure_launch`. Memory counts as written,
/// unless its mode or its `tenure_parameter` says otherwise. Pass a library's handle as
/// `TENURE_FORM_OWNED`.
///
/// Outside a batch, `function` is called once, now. In a batch its work is captured, and **it is
/// not called again while its arguments stay the same**. Tenure may also repeat a call whose work
/// it has discarded. So the function must follow these rules:
///
/// - It only queues work on `native`, and that work depends only on the arguments.
/// - It binds the library's handles to `native` at every call, because in a batch that is a private
///   stream of Tenure's.
/// - It does not call Tenure, and takes no temporary memory from a caching allocator. Pass a
///   workspace as an argument.
/// - Each library handle is used by one thread at a time.
///
/// A batch handles these cases more slowly:
///
/// - The call is captured again if an argument changes, or if an owned handle has had another use,
///   such as `tenure_owned_value`. It is captured every time if an argument points at anything but
///   the device's own memory.
/// - Work that allocates, as cuBLAS does with no workspace set, is replayed only when its arguments
///   recur, with a driver for CUDA 12.9 and up to 16 MiB a call.
/// - If the function fails, waits, queues a host function, or copies ordinary host memory or
///   managed memory, the capture is discarded and the function is called directly. The CUDA runtime
///   may still hold the failed capture's error, so clear it with `cudaGetLastError`.
///
/// @retval TENURE_ERROR if the function returns a status other than zero.
/// @retval TENURE_USAGE_ERROR if an argument does not suit its parameter, a raw pointer is unknown
///   or freed, the device cannot reach the memory, or `stream` is a host stream.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_invoke(tenure_handle stream, tenure_invoke_function function,
                            const tenure_invoke_options* options, const tenure_argument* arguments,
                            size_t count);

/// Keeps `handle` alive until the work queued on `stream` so far has finished. This counts as
/// neither a read nor a write.
///
/// @retval TENURE_USAGE_ERROR if `handle` is null, a batch or a capture.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_retain(tenure_handle stream, tenure_handle handle);

/* Batches and captures. */

/// Options for `tenure_batch_begin`.
typedef struct tenure_batch_options {
  /// Set this to the `sizeof` of the struct.
  size_t struct_size;

  /// If nonzero, lets an exposed stream batch: one that is borrowed, or whose native handle has
  /// been given out.
  ///
  /// You promise that nothing else queues work on the stream or captures it during the batch, and
  /// that nothing relies on its implicit order with the legacy default stream.
  int64_t exclusive;

  /// If nonzero, up to four commands that do not conflict may run together, with the serial result.
  ///
  /// You promise that each command names all the memory that it uses. Tenure cannot see a pointer
  /// that is stored in memory, so pass its target as `retain`. A command that may hide a pointer
  /// runs alone: for example one with an unmanaged pointer, a `TENURE_FORM_VALUE` of over 8 bytes,
  /// a mutable `__device__` variable, or a borrowed kernel.
  int64_t parallel;
} tenure_batch_options;

/// Counts of how the commands of all a stream's batches were run.
typedef struct tenure_batch_statistics {
  /// Set this to the `sizeof` of the struct.
  size_t struct_size;
  /// Commands that were replayed unchanged.
  size_t replayed;
  /// Commands that were replayed after their graph nodes had been updated.
  size_t patched;
  /// Commands that went to the driver one by one.
  size_t direct;
  /// Executable graphs that were built. If this keeps growing, the runs have too many shapes.
  size_t built;

  /// Invoked calls that were captured. If this keeps growing, their arguments change or their
  /// library handle has another use.
  size_t captured;

  struct {
    /// The stream is exposed, and the batch was not `exclusive`.
    size_t exposed_stream;
    /// The command was alone in its run.
    size_t short_run;
    /// The run's shape was new, or the cache had no room for it.
    size_t new_run;
    /// The work was enqueued or lent. Invoke it instead, so that it can be replayed.
    size_t enqueued;
    /// An invoked function could not be captured, and was called directly.
    size_t not_captured;

    /// The command cannot be replayed, such as a cooperative launch or a copy with ordinary host
    /// memory.
    size_t unsuitable;

    /// The stream cannot batch, or `TENURE_BATCH=0` or `CUDA_LAUNCH_BLOCKING=1` is set.
    size_t batching_off;
  } why_direct;  ///< Why commands went to the driver one by one. These add up to `direct`.
} tenure_batch_statistics;

/// Options for `tenure_capture_begin`.
typedef struct tenure_capture_options {
  /// Set this to the `sizeof` of the struct.
  size_t struct_size;

  /// If nonzero, memory that is allocated and dropped during the capture serves the capture's later
  /// allocations. Such memory keeps no contents from one replay to the next. By default the graph
  /// keeps each allocation separately.
  int64_t reuse_memory;
} tenure_capture_options;

/// Begins a batch, which replays the calling thread's commands on `stream` as CUDA graphs, to save
/// the cost of launching them one by one.
///
/// A batch affects the timing of work, not its results. Commands are checked as they are given, and
/// go to the driver in runs of up to 64. A run is replayed from the second time that its shape is
/// seen, with any changed arguments, grids and addresses patched in.
///
/// ```c
/// tenure_handle device = NULL, stream = NULL;
/// void* data = NULL;
/// bool failed = tenure_device_cuda(0, &device) || tenure_stream_create(device, NULL, &stream) ||
///               tenure_malloc(stream, 4096, &data);
/// for (int step = 0; step < 100 && !failed; ++step) {
///   tenure_handle batch = NULL;
///   failed = tenure_batch_begin(stream, NULL, &batch) || tenure_memset(stream, data, 0, 4096) ||
///            tenure_memset(stream, data, step, 1024) || tenure_batch_end(batch);
///   tenure_drop(batch);
/// }
/// if (failed) puts(tenure_error_message());
/// tenure_free(data);
/// tenure_drop(stream);
/// tenure_drop(device);
/// ```
///
/// - During the batch, all work on the stream must go through Tenure. `TENURE_CHECK=1` reports
///   mistakes, and `TENURE_BATCH=0` turns batches off for comparison.
/// - Waits through Tenure, events, host calls and `tenure_enqueue` submit the pending run. Tenure
///   cannot see other waits, such as `cudaDeviceSynchronize`, so end the batch before them.
/// - Zero the padding of struct arguments, or its changing bytes cause needless patches.
/// - Batches may nest. A batch does nothing in a capture, on the per-thread default stream, on a
///   host stream, or on an exposed stream without `exclusive`.
/// - Dropping `batch` without `tenure_batch_end` still submits the work, and sends any error to the
///   error handler.
///
/// @retval TENURE_USAGE_ERROR if `stream` is not a stream.
tenure_status tenure_batch_begin(tenure_handle stream, const tenure_batch_options* options,
                                 tenure_handle* batch);

/// Ends a batch and submits its pending commands, unless an outer batch continues. You must still
/// drop the handle.
///
/// @retval TENURE_USAGE_ERROR if the batch has already ended.
/// @retval TENURE_DEVICE_ERROR if the driver refused one of the batch's commands, and no wait for
///   the stream has reported that yet. The other commands still run.
tenure_status tenure_batch_end(tenure_handle batch);

/// Gets the counts for all the stream's batches so far. Set `statistics->struct_size` first.
///
/// @retval TENURE_USAGE_ERROR if `struct_size` is too small.
tenure_status tenure_stream_batch_statistics(tenure_handle stream,
                                             tenure_batch_statistics* statistics);

/// Begins to record the stream's commands into a graph, instead of running them.
///
/// Another stream joins the capture when it waits for the captured stream, which must wait for it
/// in turn before the end. Dropping `capture` without `tenure_capture_end` discards the commands
/// and leaves the streams usable.
///
/// @retval TENURE_USAGE_ERROR if the stream is a default stream or a host stream, or is already
///   being captured.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_capture_begin(tenure_handle stream, const tenure_capture_options* options,
                                   tenure_handle* capture);

/// Ends a capture and gets its graph, which keeps alive all that its commands use. You must still
/// drop `capture`.
///
/// @retval TENURE_USAGE_ERROR if the capture has already ended, a stream that joined it was not
///   waited for, or a call that CUDA forbids in a capture has invalidated it.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_capture_end(tenure_handle capture, tenure_handle* graph);

/// Makes an executable from a graph, for `tenure_launch_executable`. The executable keeps alive all
/// that its commands use.
///
/// @retval TENURE_USAGE_ERROR if the graph has conditional or memory nodes and already has an
///   executable.
/// @retval TENURE_OUT_OF_MEMORY if the driver has no room for the executable.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_instantiate(tenure_handle graph, tenure_handle* executable);

/// Queues one replay of an executable graph.
///
/// @retval TENURE_USAGE_ERROR if `stream` is being captured, or is a host stream.
/// @retval TENURE_DEVICE_ERROR if the driver refuses the call.
tenure_status tenure_launch_executable(tenure_handle stream, tenure_handle executable);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
