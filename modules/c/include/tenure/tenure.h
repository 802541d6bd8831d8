/* Tenure for C11, and for any language that can call C. It is a second door to the objects of the
 * modules, whose manual holds here too.
 *
 *     tenure_handle device, stream, buffer;
 *     if (tenure_device_cuda(0, &device) || tenure_stream_create(device, NULL, &stream) ||
 *         tenure_allocate(stream, 4096, &buffer)) {
 *       puts(tenure_error_message());
 *     }
 *
 * - A call returns a status, and never throws. A null or wrong kind of handle is a usage error.
 * - Results are the last parameters. A handle that you are given is yours to drop, and is set to
 *   null if the call fails. A handle that you pass stays yours.
 * - Options may be null, but for a launch's. Otherwise set `struct_size` to their `sizeof`, so that
 * they can grow. Zero is each other field's default.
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

typedef enum tenure_status {
  TENURE_OK = 0,
  TENURE_ERROR = 1,
  TENURE_USAGE_ERROR = 2,
  TENURE_UNAVAILABLE = 3,
  TENURE_OUT_OF_MEMORY = 4,
  TENURE_DEVICE_ERROR = 5,
  TENURE_COMPILE_ERROR = 6
} tenure_status;

/* Of this thread's latest failure, until its next. The code is the driver's, or zero. */
const char* tenure_error_message(void);
int tenure_error_code(void);

/* Gets the errors that no call can return: the race check's reports, and the failures of releases
   and host calls. It may run on any thread. */
typedef void (*tenure_error_handler)(void* context, tenure_status status, const char* message,
                                     int code);
/* With a null handler such errors are printed, and after a report an exit status of 0 becomes 66.
   `release` may be null. It gets `context` once the handler has been replaced and has returned. */
tenure_status tenure_set_error_handler(tenure_error_handler handler, void* context,
                                       void (*release)(void* context));

/* Handles. Any thread may share and drop them, and dropping never waits for a device. */

typedef struct tenure_object* tenure_handle;

/* Counts it once more, and returns it. Both accept null. */
tenure_handle tenure_share(tenure_handle handle);
void tenure_drop(tenure_handle handle);
/* For <tenure/cu.hpp> only: how often this thread has called tenure_share. */
size_t tenure_count_shares(void);

/* Puts a resource of yours in the lifetime graph. `release` runs once, also if this fails.
   If it waits for a device, as `cublasDestroy` does, name that in `when_idle`, which is otherwise
   null. It then runs only once that device is idle, and never in a drop. */
tenure_status tenure_own(void* value, void (*release)(void* value), tenure_handle when_idle,
                         tenure_handle* owner);
/* The value that `tenure_own` was given. You may change it: batches then capture their calls that
   take it again. */
tenure_status tenure_owned_value(tenure_handle owner, void** value);
tenure_status tenure_keep_alive(tenure_handle handle, tenure_handle other);
/* Several handles as one, for a `retain`. */
tenure_status tenure_group(const tenure_handle* members, size_t count, tenure_handle* group);
tenure_status tenure_set_label(tenure_handle handle, const char* label);
/* A CUstream, CUevent, CUfunction or the like, which stays Tenure's. */
tenure_status tenure_native(tenure_handle handle, void** native);

/* Devices, streams and events. */

typedef enum tenure_space {
  TENURE_SPACE_HOST = 0,
  TENURE_SPACE_PINNED = 1,
  TENURE_SPACE_CUDA = 2,
  TENURE_SPACE_MANAGED = 3
} tenure_space;

typedef struct tenure_place {
  int32_t space; /* A tenure_space. */
  int32_t ordinal;
} tenure_place;

typedef struct tenure_stream_options {
  size_t struct_size;
  int32_t priority;
  int32_t ordered; /* True or false. */
} tenure_stream_options;

typedef struct tenure_event_options {
  size_t struct_size;
  int64_t timed; /* True or false. */
} tenure_event_options;

tenure_status tenure_device_cuda(int ordinal, tenure_handle* device);
tenure_status tenure_device_host(tenure_handle* device);
tenure_status tenure_cuda_count(int* count);
/* Of a device, a stream's device, a buffer or a tensor. */
tenure_status tenure_place_of(tenure_handle handle, tenure_place* place);

tenure_status tenure_stream_create(tenure_handle device, const tenure_stream_options* options,
                                   tenure_handle* stream);
/* A null `native` is the default stream, legacy or per-thread as the caller is compiled. */
tenure_status tenure_stream_borrow(tenure_handle device, void* native, tenure_handle* stream);
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define TENURE_DEFAULT_STREAM ((void*)2) /* cudaStreamPerThread */
static inline tenure_status tenure_stream_borrow_per_thread(tenure_handle device, void* native,
                                                            tenure_handle* stream) {
  return tenure_stream_borrow(device, native ? native : TENURE_DEFAULT_STREAM, stream);
}
#define tenure_stream_borrow(...) tenure_stream_borrow_per_thread(__VA_ARGS__)
#else
#define TENURE_DEFAULT_STREAM NULL
#endif
tenure_status tenure_record(tenure_handle stream, const tenure_event_options* options,
                            tenure_handle* event);
tenure_status tenure_event_since(tenure_handle event, tenure_handle start, double* seconds);

/* Each `subject` is a stream or an event. */
tenure_status tenure_wait(tenure_handle stream, tenure_handle subject);
tenure_status tenure_done(tenure_handle subject, bool* done);
tenure_status tenure_synchronize(tenure_handle subject);
tenure_status tenure_synchronize_all(void);
/* Returns whether it was on. */
bool tenure_check_races(bool on);

/* Memory: buffers and tensors. */

/* As DLPack's. With no bits it is unknown. */
typedef struct tenure_dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
  int32_t padded; /* Whether an element of 4 or 6 bits takes a whole byte. */
} tenure_dtype;

/* A buffer is described as one axis of bytes. The arrays last as long as the handle. */
typedef struct tenure_memory {
  size_t struct_size;
  void* data;
  tenure_place place;
  tenure_dtype dtype;
  int32_t read_only;
  size_t rank;
  const int64_t* shape;
  const int64_t* strides; /* In elements. */
} tenure_memory;

typedef enum tenure_mode {
  TENURE_MODE_UNSAID = 0,
  TENURE_MODE_READS = 1,
  TENURE_MODE_WRITES = 2
} tenure_mode;

tenure_status tenure_allocate(tenure_handle stream, size_t bytes, tenure_handle* buffer);
tenure_status tenure_allocate_pinned(tenure_handle device, size_t bytes, tenure_handle* buffer);
tenure_status tenure_empty(tenure_handle stream, tenure_dtype dtype, size_t rank,
                           const int64_t* shape, tenure_handle* tensor);
/* Over memory that `owner` keeps alive. An impossible size or place is refused. */
tenure_status tenure_buffer_from_address(tenure_handle owner, void* data, size_t bytes,
                                         tenure_place place, tenure_handle* buffer);
tenure_status tenure_subbuffer(tenure_handle buffer, size_t offset, size_t bytes,
                               tenure_handle* part);
/* With null strides it is row-major. */
tenure_status tenure_view(tenure_handle buffer, tenure_dtype dtype, size_t rank,
                          const int64_t* shape, const int64_t* strides, tenure_handle* tensor);
tenure_status tenure_slice(tenure_handle tensor, int axis, int64_t begin, int64_t end, int64_t step,
                           tenure_handle* view);
/* The same elements with another shape, in which one extent may be -1. It never copies. */
tenure_status tenure_reshape(tenure_handle tensor, size_t rank, const int64_t* shape,
                             tenure_handle* view);
/* Set `description->struct_size` first. */
tenure_status tenure_describe(tenure_handle memory, tenure_memory* description);
/* A handle for a `retain` or a group, which says how the command uses `memory`. */
tenure_status tenure_mark(tenure_handle memory, tenure_mode mode, tenure_handle* marked);

/* Takes `managed` over, also if it fails. Either stream may be null. */
tenure_status tenure_from_dlpack(struct DLManagedTensorVersioned* managed, tenure_handle ready_on,
                                 tenure_handle* tensor);
tenure_status tenure_to_dlpack(tenure_handle tensor, tenure_handle consumer,
                               struct DLManagedTensorVersioned** managed);

/* Raw pointers. A command that is given one retains its allocation, as it would a buffer. */

/* In place of cudaMalloc. Any stream may use the memory. */
tenure_status tenure_malloc(tenure_handle stream, size_t bytes, void** pointer);
/* Takes the start of memory from tenure_malloc or that is registered, or null. It never waits: the
   memory lives until its last use has finished. */
tenure_status tenure_free(const void* pointer);
/* Lets commands take pointers into memory from cudaMalloc or elsewhere, until tenure_free. After
   that and the last use, `release` gets `context`, once the device is idle. With a null `release`,
   or if this call fails, the memory stays yours. */
tenure_status tenure_register(tenure_handle device, void* pointer, size_t bytes,
                              void (*release)(void* context), void* context);
/* Lets commands take pointers into a buffer or a tensor, and keeps it alive until tenure_free. */
tenure_status tenure_register_buffer(tenure_handle memory);
/* The whole allocation that `pointer` is in. For null, an empty buffer. */
tenure_status tenure_buffer_of(const void* pointer, tenure_handle* buffer);
/* One side may be any other host memory, with which the call has finished on return. */
tenure_status tenure_memcpy(tenure_handle stream, void* to, const void* from, size_t bytes);
tenure_status tenure_memset(tenure_handle stream, void* to, int byte, size_t bytes);

/* Code. */

typedef struct tenure_compile_options {
  size_t struct_size;
  const char* name;
  /* Such as "sm_90". With one, the device may be null. */
  const char* architecture;
  /* Each list is null, or ends with a null. */
  const char* const* names;
  const char* const* defines;
  const char* const* include_paths;
  const char* const* flags;
  int64_t early_start; /* True or false. */
} tenure_compile_options;

/* CUDA C++. */
tenure_status tenure_compile(tenure_handle device, const char* source,
                             const tenure_compile_options* options, tenure_handle* code);
/* Copies a cubin, a fatbin or PTX. */
tenure_status tenure_code_from_bytes(tenure_handle device, const void* bytes, size_t size,
                                     tenure_handle* code);
tenure_status tenure_global(tenure_handle code, const char* name, tenure_handle* buffer);
/* `signature` is null, or like "float, const float*, float*, int". Code from `tenure_compile` needs
   none: its launches are checked against its source. */
tenure_status tenure_kernel(tenure_handle code, const char* name, const char* signature,
                            tenure_handle* kernel);
/* `function` is a CUfunction whose code stays loaded. */
tenure_status tenure_kernel_borrow(tenure_handle device, void* function, const char* signature,
                                   tenure_handle* kernel);

/* For <tenure/cu.hpp> only: the kernels and variables that nvcc has linked into the program, by
   host symbol and device. One is forgotten when its shared object may have been closed. The first
   call gives null for one that is not known. The others trust what the compiler and the runtime
   say. */
tenure_status tenure_linked_find(const void* symbol, int ordinal, tenure_handle* kernel);
tenure_status tenure_linked_add(const void* symbol, int ordinal, void* function,
                                const char* signature, tenure_handle* kernel);
tenure_status tenure_linked_add_variable(const void* symbol, int ordinal, void* address,
                                         size_t bytes, tenure_handle* buffer);

/* Work. Each keeps what it is given alive until it has finished. A `retain` may be null. */

typedef enum tenure_form {
  /* `bytes` bytes at `value`, of no known type. They are searched for known pointers. */
  TENURE_FORM_VALUE = 0,
  TENURE_FORM_MEMORY = 1,     /* The address of `memory`, a buffer or a contiguous tensor. */
  TENURE_FORM_STRIDED = 2,    /* The tensor `memory`, for a `tenure::Strided` parameter. */
  TENURE_FORM_ADDRESS_OF = 3, /* The first element of the tensor `memory`, whatever its layout. */
  TENURE_FORM_UNMANAGED = 4,  /* `value` itself, which may be null. It keeps nothing alive. */
  /* A number of `bytes` bytes at `value`. It converts to its parameter's type if it fits. */
  TENURE_FORM_SIGNED = 5,
  TENURE_FORM_UNSIGNED = 6,
  TENURE_FORM_FLOATING = 7,
  TENURE_FORM_OWNED = 8,   /* For tenure_invoke: the value of `memory`, which is from tenure_own. */
  TENURE_FORM_POINTER = 9, /* `value` itself: null, from tenure_malloc, or registered. */
  TENURE_FORM_STRUCT = 10, /* A struct of `bytes` bytes. `value` points at its tenure_struct. */
  /* Add it to any form, to pass the bits with no conversion and no check of their type. */
  TENURE_FORM_AS_IS = 256
} tenure_form;

#define TENURE_MEMBER_READS UINTPTR_MAX
#define TENURE_MEMBER_WRITES (UINTPTR_MAX - 1)

typedef struct tenure_struct {
  const void* data;
  /* Null, or a second struct of the type that says what each member is. A pointer is
     TENURE_MEMBER_READS or TENURE_MEMBER_WRITES, and a number is 1. Where eight bytes are zero,
     `data` is searched for a pointer. */
  const void* members;
  size_t alignment;
} tenure_struct;

typedef struct tenure_argument {
  int32_t form; /* A tenure_form. */
  int32_t mode; /* A tenure_mode. */
  tenure_handle memory;
  const void* value;
  size_t bytes;
} tenure_argument;

typedef struct tenure_launch_options {
  size_t struct_size;
  /* A zero counts as one, but for `grid[0]`, with which nothing runs. */
  int64_t grid[3];
  int64_t block[3];
  int64_t cluster[3]; /* None if all are zero. */
  size_t shared_bytes;
  int32_t cooperative;
  int32_t programmatic;
  tenure_handle retain;
} tenure_launch_options;

tenure_status tenure_launch(tenure_handle stream, tenure_handle kernel,
                            const tenure_launch_options* options, const tenure_argument* arguments,
                            size_t count);
tenure_status tenure_copy(tenure_handle stream, tenure_handle to, tenure_handle from);
/* Repeats the value. If its dtype is known, a number converts to a tensor's. Null gives zeros. */
tenure_status tenure_fill(tenure_handle stream, tenure_handle to, const void* value, size_t bytes,
                          tenure_dtype dtype);
/* tenure_memcpy and tenure_memset for elements of any size. Each side has the form POINTER,
   UNMANAGED or MEMORY. A tensor must have `count` elements, and `dtype` if that is known. A null
   `value` gives zeros. */
tenure_status tenure_copy_elements(tenure_handle stream, const tenure_argument* to,
                                   const tenure_argument* from, size_t count, size_t element_bytes,
                                   tenure_dtype dtype);
tenure_status tenure_fill_elements(tenure_handle stream, const tenure_argument* to, size_t count,
                                   const void* value, size_t element_bytes);
/* Both have finished with the host's memory on return. An unknown `element` stands for bytes. */
tenure_status tenure_copy_from_host(tenure_handle stream, tenure_handle to, const void* from,
                                    size_t count, tenure_dtype element);
tenure_status tenure_copy_to_host(tenure_handle stream, void* to, size_t count,
                                  tenure_dtype element, tenure_handle from);
/* Runs `function` on another thread, in the stream's order. To free `context`, own and retain it.
 */
tenure_status tenure_call(tenure_handle stream, void (*function)(void* context), void* context,
                          tenure_handle retain);
/* Calls `work` now, to put another library's work on the native stream. It must not use Tenure. */
tenure_status tenure_enqueue(tenure_handle stream, void (*work)(void* context, void* native),
                             void* context, tenure_handle retain);
/* Like tenure_enqueue, but `work` may use Tenure, and runs in the caller's CUDA context. A batch
 * holds nothing back meanwhile. From then on the stream's native handle counts as given out. */
tenure_status tenure_lend(tenure_handle stream, void (*work)(void* context, void* native),
                          void* context, tenure_handle retain);
/* Like tenure_lend, but `work` must not keep the native handle, so the stream goes on batching. */
tenure_status tenure_lend_briefly(tenure_handle stream, void (*work)(void* context, void* native),
                                  void* context, tenure_handle retain);

/* What one parameter of an invoked function takes. */
typedef struct tenure_parameter {
  size_t bytes;
  /* The type of a number, or of the elements of memory. With no bits, any type will do. */
  tenure_dtype dtype;
  size_t alignment; /* Of the elements. Zero if any will do. */
  int64_t is_const; /* True if the function only reads the elements. */
} tenure_parameter;

typedef struct tenure_invoke_options {
  size_t struct_size;
  /* Null, or one for each argument, to check and convert it. */
  const tenure_parameter* parameters;
  /* Goes to the function, to report errors through. The work must not depend on it. */
  void* context;
  /* Tells apart the functions that one wrapper calls. The default is the function's address. */
  const void* identity;
} tenure_invoke_options;

/* Puts another library's work on `native`, and returns zero or a status of the library's. As for a
 * kernel, `arguments` has the address of each argument: of a number, or of a pointer. */
typedef int (*tenure_function)(void* context, void* native, void* const* arguments);

/* Queues a library's call as if it were a kernel. `function` must only queue work on `native`, and
 * the work must depend only on the arguments, because a batch may skip a call or repeat one. It
 * must not use Tenure. Memory counts as written, unless its mode or parameter says otherwise. */
tenure_status tenure_invoke(tenure_handle stream, tenure_function function,
                            const tenure_invoke_options* options, const tenure_argument* arguments,
                            size_t count);
tenure_status tenure_retain(tenure_handle stream, tenure_handle handle);

/* Batches and captures. A scope that is dropped without its end submits, or discards, its work. */

typedef struct tenure_batch_options {
  size_t struct_size;
  int64_t exclusive; /* True or false. */
  int64_t parallel;  /* True or false. */
} tenure_batch_options;

/* What became of the commands of all a stream's batches. */
typedef struct tenure_batch_statistics {
  size_t struct_size;
  size_t replayed;
  size_t patched;
  size_t direct;
  size_t built;
  size_t captured;
  /* These add up to `direct`. */
  struct {
    size_t exposed_stream;
    size_t short_run;
    size_t new_run;
    size_t enqueued;
    size_t not_captured;
    size_t unsuitable;
    size_t batching_off;
  } why_direct;
} tenure_batch_statistics;

typedef struct tenure_capture_options {
  size_t struct_size;
  int64_t reuse_memory; /* True or false. */
} tenure_capture_options;

tenure_status tenure_batch_begin(tenure_handle stream, const tenure_batch_options* options,
                                 tenure_handle* batch);
tenure_status tenure_batch_end(tenure_handle batch);
/* Set `statistics->struct_size` first. */
tenure_status tenure_get_batch_statistics(tenure_handle stream,
                                          tenure_batch_statistics* statistics);
tenure_status tenure_capture_begin(tenure_handle stream, const tenure_capture_options* options,
                                   tenure_handle* capture);
tenure_status tenure_capture_end(tenure_handle capture, tenure_handle* graph);
tenure_status tenure_instantiate(tenure_handle graph, tenure_handle* executable);
tenure_status tenure_launch_executable(tenure_handle stream, tenure_handle executable);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
